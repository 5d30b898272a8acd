#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/runtime/router.cuh"

namespace headrace::cuda::narrow {
namespace {

// One block, with a warp for each token. The order of the groups varies from run to run, and affects no result.
template <int kExpertsPerLane>
__global__ void __launch_bounds__(kMaxTokens* kWarpSize)
    route_kernel(ExpertWeights experts, PerToken<const float> logits, TokenCount tokens, Routing* routing,
                 int* distinct_experts) {
  __shared__ unsigned tokens_of[kExpertsPerLane * kWarpSize];
  __shared__ int group_of[kExpertsPerLane * kWarpSize];
  __shared__ float selection_bias[kExpertsPerLane * kWarpSize];
  __shared__ int group_count;
  const int token = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;

  let_next_kernel_start();
  const bool is_live = token < *tokens.live;
  for (int expert = threadIdx.x; expert < experts.routed; expert += blockDim.x) {
    tokens_of[expert] = 0;
    selection_bias[expert] = experts.selection_bias[expert];
  }
  experts.selection_bias = selection_bias;
  if (threadIdx.x == 0) group_count = 0;
  __syncthreads();
  wait_for_earlier_kernels();

  const Pick pick = is_live ? pick_experts<kExpertsPerLane>(experts, logits[token]) : Pick{};
  const bool is_routed = is_live && lane < experts.active;
  const int place = is_routed ? place_of(experts, pick.expert) : ExpertWeights::kAbsent;
  const bool is_held = place != ExpertWeights::kAbsent;
  const bool opens_group = is_held && atomicOr(&tokens_of[place], 1U << token) == 0;
  if (opens_group) group_of[place] = atomicAdd(&group_count, 1);
  __syncthreads();

  if (opens_group)
    routing->groups[group_of[place]] = {static_cast<uint16_t>(place), static_cast<uint16_t>(tokens_of[place])};
  if (threadIdx.x >= group_count && threadIdx.x < max_routed_groups(experts, tokens.padded)) {
    routing->groups[threadIdx.x] = {};
  }
  if (is_live && lane < experts.picks()) {
    const int group = is_held ? experts.has_shared() + group_of[place] : is_routed ? Term::kNothing : 0;
    const bool scales_input = is_routed && experts.scales_input;
    routing->terms[token][lane] = {group, scales_input ? 1 : pick.weight};
    if (group != Term::kNothing) routing->input_factors[group * kMaxTokens + token] = scales_input ? pick.weight : 1;
  }
  if (threadIdx.x == 0) atomicAdd(distinct_experts, group_count);
}

}  // namespace

void route(const ExpertWeights& experts, PerToken<const float> logits, TokenCount tokens, Routing* routing,
           int* distinct_experts, cudaStream_t stream) {
  const int per_lane = ceil_div(experts.routed, kWarpSize);
  launch(per_lane <= 8    ? route_kernel<8>
         : per_lane <= 16 ? route_kernel<16>
                          : route_kernel<kMaxExperts / kWarpSize>,
         {dim3(1), dim3(tokens.padded * kWarpSize)}, stream, experts, logits, tokens, routing, distinct_experts);
}

}  // namespace headrace::cuda::narrow
