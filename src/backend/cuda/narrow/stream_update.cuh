#pragma once

#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/runtime/math.cuh"

namespace headrace::cuda::narrow {

// Two adjacent channels of one token's residual stream, loaded early so that adding to them waits for nothing.
class StreamPair {
 public:
  StreamPair() = default;

  __device__ StreamPair(const StreamUpdate& update, int token, int channel)
      : value_(update.residual.data == nullptr ? float2{}
                                               : *reinterpret_cast<const float2*>(update.residual[token] + channel)),
        weight_(*reinterpret_cast<const float2*>(update.norm_weight + channel)) {}

  // Called together by an aligned group of kLanes lanes that hold the same token.
  template <int kLanes>
  __device__ void add(const StreamUpdate& update, int token, int channel, float2 term) const {
    const float2 sum{value_.x + term.x, value_.y + term.y};
    if (update.residual.data != nullptr) *reinterpret_cast<float2*>(update.residual[token] + channel) = sum;
    *reinterpret_cast<uint32_t*>(update.weighted[token] + channel) = pack_bf16(sum.x * weight_.x, sum.y * weight_.y);

    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned group = (kAllLanes >> (kWarpSize - kLanes)) << (lane - lane % kLanes);
    float squares = sum.x * sum.x + sum.y * sum.y;
#pragma unroll
    for (int offset = kLanes / 2; offset > 0; offset /= 2) squares += __shfl_xor_sync(group, squares, offset);
    if (lane % kLanes == 0) atomicAdd(update.squares + token, static_cast<double>(squares));
  }

 private:
  float2 value_;
  float2 weight_;
};

}  // namespace headrace::cuda::narrow
