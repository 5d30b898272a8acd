// The vectors that kernels work in, and common functions of them. Highway compiles them once for each target.
#if defined(HEADRACE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_MATH_INL_H
#undef HEADRACE_CPU_MATH_INL_H
#else
#define HEADRACE_CPU_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using BFloat16 = hwy::bfloat16_t;
using Float16 = hwy::float16_t;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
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

// At most `count` values. Masked stores are slow on AMD's processors, so only a row's end takes one.
HWY_INLINE void store_some(Vector vector, float* out, size_t count) {
  if (count >= kLanes) return store(vector, out);
  hn::StoreN(vector, Floats(), out, count);
}

// Saturates below fp32's largest number, gives zero in place of subnormal results, and keeps NaN. Those limits let it
// take half the instructions of Highway's, at the same accuracy.
HWY_INLINE Vector exponential(Vector x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // A sum with it has a biased exponent in its last bits.
  constexpr float kLn2High = 0x1.62ep-1F;      // Short enough for its multiples to be exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = hn::IfThenElse(hn::Gt(x, splat(88)), splat(88), x);

  // e^x = 2^n e^rest, where |rest| <= ln 2 / 2.
  const Vector rounded = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Vector n = hn::Sub(rounded, splat(kRounder));
  const Vector rest = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  const Vector power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), rounded)));
  const auto horner = [rest](Vector sum, float term) HWY_ATTR { return hn::MulAdd(sum, rest, splat(term)); };
  const Vector high = horner(horner(horner(splat(1.0F / 5040), 1.0F / 720), 1.0F / 120), 1.0F / 24);
  const Vector series = horner(horner(horner(horner(high, 1.0F / 6), 1.0F / 2), 1), 1);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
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
