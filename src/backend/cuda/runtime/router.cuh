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

// The group of `mlps` that holds a pick's expert, or ExpertWeights::kAbsent. The shared expert's number is `routed`.
__device__ inline int place_of(const ExpertWeights& experts, int expert) {
  if (expert == experts.routed) return experts.held();
  return experts.map == nullptr ? expert : experts.map[expert];
}

// For a whole warp, in which keys[i] is that of expert 32 i + lane: clears those outside the best groups.
template <int kPerLane>
__device__ inline void keep_best_groups(const ExpertWeights& experts, uint32_t (&keys)[kPerLane]) {
  const int lane = threadIdx.x % kWarpSize;
  const int size = experts.routed / experts.groups;
  const auto is_in = [&](int i, int group) {
    return static_cast<unsigned>(i * kWarpSize + lane - group * size) < size;
  };

  uint32_t merit = 0;  // Of the group with this lane's number.
#pragma unroll 1
  for (int group = 0; group < experts.groups; ++group) {
    uint32_t best = 0;
    uint32_t next = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t key = is_in(i, group) ? keys[i] : 0;
      next = max(next, min(best, key));
      best = max(best, key);
    }
    const uint32_t first = __reduce_max_sync(kAllLanes, best);
    const int winner = __ffs(__ballot_sync(kAllLanes, best == first)) - 1;
    const uint32_t second = __reduce_max_sync(kAllLanes, lane == winner ? next : best);
    if (lane == group) merit = ordered_key(from_ordered_key(first) + from_ordered_key(second));
  }

#pragma unroll 1
  for (int group = 0; group < experts.groups; ++group) {
    const uint32_t own = __shfl_sync(kAllLanes, merit, group);
    if (__popc(__ballot_sync(kAllLanes, merit > own || (merit == own && lane < group))) < experts.active_groups)
      continue;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = is_in(i, group) ? 0 : keys[i];
  }
}

// values[index], without moving them from registers to memory.
template <int kCount>
__device__ inline uint32_t element_at(const uint32_t* values, int index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const uint32_t low = element_at<kCount / 2>(values, index);
    const uint32_t high = element_at<kCount / 2>(values + kCount / 2, index);
    uint32_t chosen = 0;
    asm("slct.u32.s32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(-(index & kCount / 2)));
    return chosen;
  }
}

// Gives lane i < experts.active the expert with the i-th largest key, the first of equal ones, and the other lanes the
// shared expert. Lane i keeps the largest of the keys[i], so a round looks at one key in each lane.
template <int kPerLane>
__device__ inline int take_best(const ExpertWeights& experts, const uint32_t (&keys)[kPerLane]) {
  const int lane = lane_index();
  uint32_t run_best = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t best = __reduce_max_sync(kAllLanes, keys[i]);
    if (lane == i) run_best = best;
  }

  int expert = experts.routed;
  unsigned taken = 0;  // Bit i stands for keys[i].
  uint32_t best = __reduce_max_sync(kAllLanes, run_best);
#pragma unroll 1
  for (int round = 0; round < experts.active; ++round) {
    const int run = __ffs(__ballot_sync(kAllLanes, run_best == best)) - 1;
    uint32_t key = element_at<kPerLane>(keys, run);
    if (taken >> run & 1) key = 0;
    const unsigned winners = __ballot_sync(kAllLanes, key == best);
    if ((winners & -winners) == 1U << lane) key = 0, taken |= 1U << run;
    best = __reduce_max_sync(kAllLanes, lane == run ? key : max(key, run_best));
    const uint32_t rest = __reduce_max_sync(kAllLanes, key);
    if (lane == run) run_best = rest;
    if (lane == round) expert = run * kWarpSize + __ffs(winners) - 1;
  }
  return expert;
}

// Called by a whole warp with one token's router logits. Lane i < experts.active gets the i-th pick, and the next lane
// the shared expert, wherever that is kept. The picks are distinct and valid whatever the logits' bits. kPerLane * 32
// is at least experts.routed.
template <int kPerLane>
__device__ inline Pick pick_experts(const ExpertWeights& experts, const float* logits) {
  const int lane = threadIdx.x % kWarpSize;
  const bool by_logit = experts.softmax || experts.ranks_logits;  // A softmax keeps the order of its logits.
  float merits[kPerLane];
  float biases[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {  // Without a branch, so that the loads travel together.
    const int expert = min(i * kWarpSize + lane, experts.routed - 1);
    merits[i] = logits[expert];
    biases[i] = by_logit ? 0.0F : experts.selection_bias[expert];
  }
  uint32_t keys[kPerLane];  // 0 is an expert that may not be picked.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!by_logit) merits[i] = sigmoid(merits[i]) + biases[i];
    keys[i] = i * kWarpSize + lane < experts.routed ? max(ordered_key(merits[i]), 1U) : 0;
  }
  if (experts.active_groups < experts.groups) keep_best_groups(experts, keys);

  Pick pick{take_best(experts, keys), 0.0F};
  const bool is_routed = lane < experts.active;
  const bool is_gated = lane == experts.active && experts.has_shared_gate;
  const float logit = is_routed || is_gated ? logits[is_gated ? experts.shared_gate_row() : pick.expert] : 0.0F;
  const float score = experts.softmax ? softmax_score(experts, logits, logit) : sigmoid(logit);
  const float total = experts.renormalize ? warp_sum(is_routed ? score : 0.0F) + 1e-20F : 1.0F;
  pick.weight = is_routed ? experts.scale * score / total : is_gated ? sigmoid(logit) : 1.0F;
  return pick;
}

}  // namespace headrace::cuda
