// What a gated MLP makes of its gate and up projection.
#pragma once

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// Errs by 2^-11 of the result, which is less than a rounding to BF16.
__device__ inline float fast_tanh(float x) {
  float tangent = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(x));
  return tangent;
}

__device__ inline float situ(GateActivation activation, float gate, float up) {
  const auto capped = [](float x, float limit) { return limit * fast_tanh(x * fast_inverse(limit)); };
  return capped(gate, activation.beta) * sigmoid(gate) * capped(up, activation.linear_beta);
}

__device__ inline float activate(GateActivation activation, float gate, float up) {
  return activation.is_situ() ? situ(activation, gate, up) : silu(gate) * up;
}

}  // namespace headrace::cuda
