// The router's choice of experts for one token.
#pragma once

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

struct Pick {
  int expert;
  float weight;
};

// For a whole warp, whose first lane has the largest logit. The softmax's denominator is left out where renormalising
// would cancel it.
__device__ inline float softmax_score(const ExpertWeights& experts, const float* logits, float logit) {
  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const float score = __expf(logit - largest);
  if (experts.renormalize) return score;
  float total = 0;
#pragma unroll 1
  for (int expert = threadIdx.x % kWarpSize; expert < experts.routed; expert += kWarpSize) {
    total += __expf(logits[expert] - largest);
  }
  return score / warp_sum(total);
}

// Called by a whole warp with one token's router logits. Lane i < experts.picks() gets the i-th pick; the shared expert
// comes last. The picks are distinct and valid whatever the logits' bits. kPerLane * 32 is at least experts.routed.
template <int kPerLane>
__device__ inline Pick pick_experts(const ExpertWeights& experts, const float* logits) {
  const int lane = threadIdx.x % kWarpSize;
  float merits[kPerLane];
  float biases[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {  // Without a branch, so that the loads travel together.
    const int expert = min(lane * kPerLane + i, experts.routed - 1);
    merits[i] = logits[expert];
    biases[i] = experts.softmax ? 0.0F : experts.selection_bias[expert];
  }
  uint32_t keys[kPerLane];  // 0 is an expert that is taken or does not exist.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!experts.softmax) merits[i] = sigmoid(merits[i]) + biases[i];  // A softmax keeps the order of its logits.
    keys[i] = lane * kPerLane + i < experts.routed ? max(ordered_key(merits[i]), 1U) : 0;
  }

  Pick pick{experts.routed, 0.0F};
#pragma unroll 2
  for (int round = 0; round < experts.active; ++round) {
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best = max(best, keys[i]);
    uint32_t places = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) places |= keys[i] == best ? 1U << i : 0;
    // Lanes hold ascending runs of experts, so on a tie the first place of the first lane wins.
    const int place = __ffs(places) - 1;
    const int winner = __ffs(__ballot_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best))) - 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = lane == winner && i == place ? 0 : keys[i];
    const int expert = __shfl_sync(kAllLanes, lane * kPerLane + place, winner);
    if (lane == round) pick.expert = expert;
  }

  const bool is_routed = lane < experts.active;
  const bool is_gated = lane == experts.active && experts.has_shared_gate;
  const float logit = is_routed || is_gated ? logits[is_gated ? experts.shared_gate_row() : pick.expert] : 0.0F;
  const float score = experts.softmax ? softmax_score(experts, logits, logit) : sigmoid(logit);
  const float total = experts.renormalize ? warp_sum(is_routed ? score : 0.0F) + 1e-20F : 1.0F;
  pick.weight = is_routed ? experts.scale * score / total : is_gated ? sigmoid(logit) : 1.0F;
  return pick;
}

}  // namespace headrace::cuda
