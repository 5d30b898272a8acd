// The sigmoid router's choice of experts for one token.
#pragma once

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

struct Pick {
  int expert;
  float weight;
};

// Called by a whole warp with one token's router logits. Lane i < experts.picks() gets the i-th pick; the shared expert
// comes last. The picks are distinct and valid whatever the logits' bits. kPerLane * 32 is at least experts.routed.
template <int kPerLane>
__device__ inline Pick pick_experts(const ExpertWeights& experts, const float* logits) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t keys[kPerLane];  // 0 is an expert that is taken or does not exist.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    keys[i] =
        expert < experts.routed ? max(ordered_key(sigmoid(logits[expert]) + experts.selection_bias[expert]), 1U) : 0;
  }

  Pick pick{experts.routed, 0.0F};
  for (int round = 0; round < experts.active; ++round) {
    uint32_t best_key = 0;
    int best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > best_key) best_key = keys[i], best = i * kWarpSize + lane;
    }
    const bool has_largest = best_key == __reduce_max_sync(kAllLanes, best_key);
    const int winner = __reduce_min_sync(kAllLanes, has_largest ? best : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane == winner) keys[i] = 0;
    }
    if (lane == round) pick.expert = winner;
  }

  const bool is_routed = lane < experts.active;
  const float score = is_routed ? sigmoid(logits[pick.expert]) : 0.0F;
  const float total = experts.renormalize ? warp_sum(score) + 1e-20F : 1.0F;
  pick.weight = is_routed ? experts.scale * score / total : 1.0F;
  return pick;
}

}  // namespace headrace::cuda
