// The vectors that kernels work in, and common functions of them. Highway compiles them once for each target.
#if defined(HEADRACE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_MATH_INL_H
#undef HEADRACE_CPU_MATH_INL_H
#else
#define HEADRACE_CPU_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using BFloat16 = hwy::bfloat16_t;
using Float16 = hwy::float16_t;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* values) { return hn::LoadU(Floats(), values); }
HWY_INLINE void store(Vector vector, float* out) { hn::StoreU(vector, Floats(), out); }

// The same for 16-bit types, rounding to nearest even.
template <typename T>
HWY_INLINE Vector load(const T* values) {
  return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<T, Floats>(), values));
}

template <typename T>
HWY_INLINE void store(Vector vector, T* out) {
  hn::StoreU(hn::DemoteTo(hn::Rebind<T, Floats>(), vector), hn::Rebind<T, Floats>(), out);
}

// Saturates below fp32's largest number, gives zero for minus infinity, and keeps NaN.
HWY_INLINE Vector exponential(Vector x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Floats(), hn::Min(x, splat(88))));
}

HWY_INLINE Vector sigmoid(Vector x) { return hn::Div(splat(1), hn::Add(splat(1), exponential(hn::Neg(x)))); }
HWY_INLINE Vector silu(Vector x) { return hn::Mul(x, sigmoid(x)); }

HWY_INLINE float sum_of_squares(const float* values, int count) {
  Vector sum = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vector x = hn::LoadN(Floats(), values + i, count - i);
    sum = hn::MulAdd(x, x, sum);
  }
  return hn::ReduceSum(Floats(), sum);
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
