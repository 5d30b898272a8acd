#include "backend/cpu/kernels/vector.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/vector.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

const char* vector_target() { return hwy::TargetName(HWY_TARGET); }

// out = function(a, b)
template <typename Function>
HWY_INLINE void combine(const float* a, const float* b, size_t count, float* out, Function function) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(function(load(a + i), load(b + i)), out + i);
  if (const size_t rest = count - i; rest > 0) {
    hn::StoreN(function(hn::LoadN(Floats(), a + i, rest), hn::LoadN(Floats(), b + i, rest)), Floats(), out + i, rest);
  }
}

void rms_norm(const float* x, std::span<const float> weight, float epsilon, float* out) {
  const int count = static_cast<int>(weight.size());
  const float factor = 1 / std::sqrt(sum_of_squares(x, count) / static_cast<float>(count) + epsilon);
  combine(x, weight.data(), count, out,
          [factor](Vector a, Vector b) HWY_ATTR { return hn::Mul(hn::Mul(a, splat(factor)), b); });
}

HWY_FLATTEN void apply_silu_gate(std::span<float> x, const float* gate) {
  combine(x.data(), gate, x.size(), x.data(), [](Vector a, Vector b) HWY_ATTR { return hn::Mul(a, silu(b)); });
}

HWY_FLATTEN void apply_sigmoid_gate(std::span<float> x, const float* gate) {
  combine(x.data(), gate, x.size(), x.data(), [](Vector a, Vector b) HWY_ATTR { return hn::Mul(a, sigmoid(b)); });
}

HWY_INLINE Vector soft_limit(Vector x, float limit) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Mul(splat(limit), hn::Tanh(Floats(), hn::Mul(x, splat(1 / limit)))));
}

void apply_situ_gate(std::span<float> x, const float* gate, float gate_limit, float limit) {
  combine(x.data(), gate, x.size(), x.data(), [=](Vector a, Vector b) HWY_ATTR {
    return hn::Mul(soft_limit(a, limit), hn::Mul(soft_limit(b, gate_limit), sigmoid(b)));
  });
}

float dot(std::span<const float> a, const float* b) {
  Vector sum = splat(0);
  for (size_t i = 0; i < a.size(); i += kLanes) {
    sum = hn::MulAdd(hn::LoadN(Floats(), &a[i], a.size() - i), hn::LoadN(Floats(), b + i, a.size() - i), sum);
  }
  return hn::ReduceSum(Floats(), sum);
}

void add_scaled(std::span<const float> x, float factor, float* out) {
  combine(x.data(), out, x.size(), out,
          [factor](Vector a, Vector b) HWY_ATTR { return hn::MulAdd(a, splat(factor), b); });
}

void rotate(float* head, const float* rotation, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int rest = half - i;
    const Vector first = hn::LoadN(Floats(), head + i, rest);
    const Vector second = hn::LoadN(Floats(), head + half + i, rest);
    const Vector cosine = hn::LoadN(Floats(), rotation + i, rest);
    const Vector sine = hn::LoadN(Floats(), rotation + half + i, rest);
    store_some(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), head + i, rest);
    store_some(hn::MulAdd(first, sine, hn::Mul(second, cosine)), head + half + i, rest);
  }
}

std::optional<float> finite_maximum(std::span<const float> x) {
  Vector largest = splat(x.front());
  auto finite = hn::IsFinite(largest);
  for (size_t i = 0; i < x.size(); i += kLanes) {
    const Vector values = i + kLanes <= x.size() ? load(&x[i]) : hn::LoadNOr(largest, Floats(), &x[i], x.size() - i);
    largest = hn::Max(largest, values);
    finite = hn::And(finite, hn::IsFinite(values));
  }
  return hn::AllTrue(Floats(), finite) ? std::optional(hn::ReduceMax(Floats(), largest)) : std::nullopt;
}

double exponentiate(std::span<const float> x, float shift, float factor, float* out) {
  constexpr size_t kRun = 1024;  // Short enough to sum in fp32.
  double total = 0;
  for (size_t first = 0; first < x.size(); first += kRun) {
    Vector sum = splat(0);
    for (size_t i = first; i < std::min(first + kRun, x.size()); i += kLanes) {
      const Vector values = hn::LoadNOr(splat(-INFINITY), Floats(), &x[i], x.size() - i);
      const Vector powers = exponential(hn::Mul(hn::Sub(values, splat(shift)), splat(factor)));
      store_some(powers, out + i, x.size() - i);
      sum = hn::Add(sum, powers);
    }
    total += hn::ReduceSum(Floats(), sum);
  }
  return total;
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(vector_target);
HWY_EXPORT(rms_norm);
HWY_EXPORT(apply_silu_gate);
HWY_EXPORT(apply_sigmoid_gate);
HWY_EXPORT(apply_situ_gate);
HWY_EXPORT(dot);
HWY_EXPORT(add_scaled);
HWY_EXPORT(rotate);
HWY_EXPORT(finite_maximum);
HWY_EXPORT(exponentiate);

const char* vector_target() { return HWY_DYNAMIC_DISPATCH(vector_target)(); }

void rms_norm(const float* x, std::span<const float> weight, float epsilon, float* out) {
  HWY_DYNAMIC_DISPATCH(rms_norm)(x, weight, epsilon, out);
}

void apply_silu_gate(std::span<float> x, const float* gate) { HWY_DYNAMIC_DISPATCH(apply_silu_gate)(x, gate); }

void apply_sigmoid_gate(std::span<float> x, const float* gate) { HWY_DYNAMIC_DISPATCH(apply_sigmoid_gate)(x, gate); }

void apply_situ_gate(std::span<float> x, const float* gate, float gate_limit, float limit) {
  HWY_DYNAMIC_DISPATCH(apply_situ_gate)(x, gate, gate_limit, limit);
}

float dot(std::span<const float> a, const float* b) { return HWY_DYNAMIC_DISPATCH(dot)(a, b); }

void add_scaled(std::span<const float> x, float factor, float* out) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(x, factor, out);
}

void rotate(float* head, const float* rotation, int half) { HWY_DYNAMIC_DISPATCH(rotate)(head, rotation, half); }

std::optional<float> finite_maximum(std::span<const float> x) { return HWY_DYNAMIC_DISPATCH(finite_maximum)(x); }

double exponentiate(std::span<const float> x, float shift, float factor, float* out) {
  return HWY_DYNAMIC_DISPATCH(exponentiate)(x, shift, factor, out);
}

void softmax(std::span<float> x) {
  const auto total = static_cast<float>(exponentiate(x, std::ranges::max(x), 1, x.data()));
  for (float& power : x) power /= total;
}

}  // namespace headrace::cpu
#endif
