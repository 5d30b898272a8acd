#include "backend/cuda/residual_mix.h"
#include "backend/cuda/runtime/math.cuh"

namespace headrace::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// One block for each token. Every warp computes the softmax for itself, a lane for each source.
__global__ void __launch_bounds__(kThreads) mix_kernel(MixSite site, MixMemory memory, TokenCount tokens) {
  __shared__ float2 partial_sums[kMaxSavedResiduals + 1][kWarps];  // Against the score, and of squares.
  let_next_kernel_start();
  const int token = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  const bool is_live = token < *tokens.live;
  wait_for_earlier_kernels();
  if (!is_live) return;

  const int quads = memory.hidden / 4;
  auto* const saved = reinterpret_cast<float4*>(memory.saved[token]);
  auto* const residual = reinterpret_cast<float4*>(memory.residual[token]);
  const auto source = [&](int j) { return j < site.saved ? saved + j * quads : residual; };

  for (int j = 0; j <= site.saved; ++j) {
    float2 sums{};
#pragma unroll 4
    for (int i = threadIdx.x; i < quads; i += kThreads) {
      const float4 values = source(j)[i];
      sums = {sums.x + dot(values, reinterpret_cast<const float4*>(site.score)[i]), sums.y + dot(values, values)};
    }
    sums = {warp_sum(sums.x), warp_sum(sums.y)};
    if (lane == 0) partial_sums[j][threadIdx.x / kWarpSize] = sums;
  }
  __syncthreads();

  float score = -INFINITY;
  if (lane <= site.saved) {
    float2 sums{};
    for (const float2 partial : partial_sums[lane]) sums = {sums.x + partial.x, sums.y + partial.y};
    score = sums.x * rsqrtf(sums.y / memory.hidden + site.epsilon);
  }
  const float mass = __expf(score - warp_max(score));
  __shared__ float weights[kWarps][kWarpSize];
  float* const weight_of = weights[threadIdx.x / kWarpSize];
  weight_of[lane] = mass / warp_sum(mass);
  __syncwarp();

  for (int i = threadIdx.x; i < quads; i += kThreads) {
    float4 mix{};
#pragma unroll 4
    for (int j = 0; j <= site.saved; ++j) {
      const float4 values = source(j)[i];
      const float weight = weight_of[j];
      mix = {mix.x + weight * values.x, mix.y + weight * values.y, mix.z + weight * values.z,
             mix.w + weight * values.w};
    }
    reinterpret_cast<float4*>(memory.mixed[token])[i] = mix;
    if (site.saves) {
      saved[site.saved * quads + i] = residual[i];
      residual[i] = {};
    }
  }
}

}  // namespace

void mix_residuals(const MixSite& site, const MixMemory& memory, TokenCount tokens, cudaStream_t stream) {
  launch(mix_kernel, {dim3(tokens.padded), dim3(kThreads)}, stream, site, memory, tokens);
}

}  // namespace headrace::cuda
