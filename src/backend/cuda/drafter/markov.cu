#include "backend/cuda/drafter/markov.h"
#include "backend/cuda/wide/channels.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 256;

// Grid: (channels, tokens), as below.
__global__ void gate_kernel(PerToken<const bf16> values, PerToken<const float> gates, const float* bias, int width,
                            PerToken<bf16> out, TokenCount tokens) {
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (!wide::begin_token(tokens, blockIdx.y) || channel >= width) return;
  out[blockIdx.y][channel] =
      __float2bfloat16(float{values[blockIdx.y][channel]} * sigmoid(gates[blockIdx.y][channel] + bias[channel]));
}

__global__ void add_kernel(PerToken<float> logits, PerToken<const float> terms, int quads, TokenCount tokens) {
  const int quad = blockIdx.x * kThreads + threadIdx.x;
  if (!wide::begin_token(tokens, blockIdx.y) || quad >= quads) return;
  float4& sum = reinterpret_cast<float4*>(logits[blockIdx.y])[quad];
  const float4 term = reinterpret_cast<const float4*>(terms[blockIdx.y])[quad];
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

LaunchShape thread_for_each(int items, TokenCount tokens) {
  return {dim3(ceil_div(items, kThreads), tokens.padded), dim3(kThreads)};
}

}  // namespace

void apply_gate(PerToken<const bf16> values, PerToken<const float> gates, const float* bias, int width,
                PerToken<bf16> out, TokenCount tokens, cudaStream_t stream) {
  launch(gate_kernel, thread_for_each(width, tokens), stream, values, gates, bias, width, out, tokens);
}

void add_logits(PerToken<float> logits, PerToken<const float> terms, int width, TokenCount tokens,
                cudaStream_t stream) {
  launch(add_kernel, thread_for_each(width / 4, tokens), stream, logits, terms, width / 4, tokens);
}

}  // namespace headrace::cuda
