#pragma once

#include <algorithm>

#include "backend/cuda/runtime/launch.cuh"
#include "core/portable.h"

namespace headrace::cuda {

// Lays items end to end, for a kernel of one block that takes a row in each thread and goes through them in rounds.
class Packer {
 public:
  static constexpr int kMaxWarps = 8;

  static LaunchShape shape_for(int rows) { return {1, std::min(ceil_div(rows, kWarpSize), kMaxWarps) * kWarpSize}; }

  // Where this thread's item starts. All threads call it in each round.
  __device__ int take(int size) {
    __shared__ int warp_sizes[kMaxWarps];
    const int warp = threadIdx.x / kWarpSize;
    int end = size;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_index() >= distance) end += earlier;
    }
    __syncthreads();
    if (lane_index() == kWarpSize - 1) warp_sizes[warp] = end;
    __syncthreads();
    const int warp_size = lane_index() < blockDim.x / kWarpSize ? warp_sizes[lane_index()] : 0;
    const int start = total_ + __reduce_add_sync(kAllLanes, lane_index() < warp ? warp_size : 0) + end - size;
    total_ += __reduce_add_sync(kAllLanes, warp_size);
    return start;
  }

  __device__ int total() const { return total_; }

 private:
  int total_ = 0;
};

}  // namespace headrace::cuda
