// Functions of vectors that several kernels use. Highway compiles them once for each target.
#if defined(HEADRACE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_MATH_INL_H
#undef HEADRACE_CPU_MATH_INL_H
#else
#define HEADRACE_CPU_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "backend/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* values) { return hn::LoadU(Floats(), values); }
HWY_INLINE void store(Vector vector, float* out) { hn::StoreU(vector, Floats(), out); }

// Saturates below fp32's largest number, and gives zero for minus infinity.
HWY_INLINE Vector exponential(Vector x) { return hn::Exp(Floats(), hn::Min(x, splat(88))); }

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
