#include "backend/cpu/kernels/convolution.h"

#include "delta_rule/page.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/convolution.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

using delta_rule::kFilterTaps;
using delta_rule::kHeadSize;

template <typename T>
void convolve_as(const Convolution& convolution) {
  const auto* before = reinterpret_cast<const T*>(convolution.read_window);
  auto* window = reinterpret_cast<T*>(convolution.write_window);
  const auto row_of = [&](int token) {
    return delta_rule::window_row(convolution.position + token) * convolution.channels;
  };
  if (before != window) {
    for (int token = 1 - kFilterTaps; token < 0; ++token) {
      const int row = row_of(token);
      for (int i = row; i < row + kHeadSize; i += kLanes) store(before ? load(before + i) : splat(0), window + i);
    }
  }

  for (int token = 0; token < convolution.tokens; ++token) {
    T* inputs[kFilterTaps];
    for (int tap = 0; tap < kFilterTaps; ++tap) inputs[tap] = window + row_of(token + tap + 1 - kFilterTaps);
    float* values = convolution.values[token];
    for (int i = 0; i < kHeadSize; i += kLanes) {
      store(load(values + i), inputs[kFilterTaps - 1] + i);
      Vector sum = splat(0);
      HWY_UNROLL(4)
      for (int tap = 0; tap < kFilterTaps; ++tap) {
        sum = hn::MulAdd(load(inputs[tap] + i), load(convolution.filter + tap * convolution.channels + i), sum);
      }
      store(silu(sum), values + i);
    }
  }
}

void convolve(const Convolution& convolution) {
  (convolution.window_type == DType::kFloat32 ? convolve_as<float> : convolve_as<BFloat16>)(convolution);
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(convolve);

void convolve(const Convolution& convolution) { HWY_DYNAMIC_DISPATCH(convolve)(convolution); }

}  // namespace headrace::cpu
#endif
