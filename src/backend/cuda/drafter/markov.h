// What DSpark's Markov head needs besides products.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// out = values * sigmoid(gates + bias), for `width` channels.
void apply_gate(PerToken<const bf16> values, PerToken<const float> gates, const float* bias, int width,
                PerToken<bf16> out, TokenCount tokens, cudaStream_t stream);

// logits += terms, for `width` channels, which is a multiple of 4.
void add_logits(PerToken<float> logits, PerToken<const float> terms, int width, TokenCount tokens, cudaStream_t stream);

}  // namespace headrace::cuda
