// For kernels that give each token a block, and each thread runs of eight consecutive channels.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::wide {

inline constexpr int kRunLength = 8;
inline constexpr int kChannelsPerWarp = kRunLength * kWarpSize;
inline constexpr int kMaxTokenWarps =
    16;  // So that several blocks share a multiprocessor, and hide each other's waits.

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Two E4M3 values, the first in the low byte. Saturates.
__device__ inline uint16_t pack_fp8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

struct ChannelRun {
  float values[kRunLength] = {};

  __device__ static ChannelRun load(const float* from) {
    const float4 low = reinterpret_cast<const float4*>(from)[0];
    const float4 high = reinterpret_cast<const float4*>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ static ChannelRun load(const bf16* from) { return unpack(*reinterpret_cast<const uint4*>(from)); }

  __device__ static ChannelRun unpack(uint4 words) {
    const float2 a = unpack_bf16(words.x);
    const float2 b = unpack_bf16(words.y);
    const float2 c = unpack_bf16(words.z);
    const float2 d = unpack_bf16(words.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ void add(float weight, const ChannelRun& term) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) values[i] += weight * term.values[i];
  }

  __device__ void store(float* to) const {
    reinterpret_cast<float4*>(to)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(to)[1] = {values[4], values[5], values[6], values[7]};
  }

  __device__ void store(bf16* to) const {
    *reinterpret_cast<uint4*>(to) = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                                     pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
  }
};

inline LaunchShape block_per_token(TokenCount tokens, int width) {
  const int warp_runs = ceil_div(width, kChannelsPerWarp);
  const int passes = ceil_div(warp_runs, int{kMaxTokenWarps});
  return {.grid = dim3(tokens.padded), .block = dim3(ceil_div(warp_runs, passes) * kWarpSize)};
}

// Calls visit(first channel) for each of this thread's runs below `width`.
template <typename Visit>
__device__ inline void for_each_run(int width, const Visit& visit) {
  const int stride = static_cast<int>(blockDim.x) * kRunLength;
#pragma unroll 1
  for (int channel = static_cast<int>(threadIdx.x) * kRunLength; channel < width; channel += stride) visit(channel);
}

__device__ inline int live_count(TokenCount tokens) { return tokens.live == nullptr ? tokens.padded : *tokens.live; }

// Lets the next kernel start and waits for the earlier ones. False if `token` is dead.
__device__ inline bool begin_token(TokenCount tokens, int token) {
  let_next_kernel_start();
  const bool is_live = token < live_count(tokens);
  wait_for_earlier_kernels();
  return is_live;
}

}  // namespace headrace::cuda::wide
