#include "backend/cuda/runtime/router.cuh"
#include "backend/cuda/wide/normalize.cuh"
#include "backend/cuda/wide/routing.h"

namespace headrace::cuda::wide {
namespace {

constexpr int kTokensPerBlock = 4;

// One warp for each token.
template <int kPerLane>
__global__ void route_kernel(ExpertWeights experts, PerToken<const float> logits, ExpertLists lists,
                             float* pick_weights, int* distinct_experts, TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x * kTokensPerBlock + threadIdx.x / kWarpSize);
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (!begin_token(tokens, token)) return;

  const Pick pick = pick_experts<kPerLane>(experts, logits[token]);
  if (lane >= experts.picks()) return;

  int place = token;  // In the shared expert's list, which needs no atomics.
  if (lane < experts.active) {
    place = atomicAdd(&lists.sizes[pick.expert].value, 1);
    if (place == 0) atomicAdd(distinct_experts, 1);
  } else if (token == 0) {
    lists.sizes[pick.expert].value = live_count(tokens);
  }
  const int row = token * experts.picks() + lane;
  lists.rows[pick.expert * lists.capacity + place] = row;
  pick_weights[row] = pick.weight;
}

__global__ void combine_kernel(PerToken<const bf16> outputs, const float* pick_weights, int picks, Stream stream,
                               NormOutputs normalized, TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x);
  prefetch_norm(stream);
  if (!begin_token(tokens, token)) return;
  normalize_token(stream, normalized, token, [&](int channel) {
    ChannelRun sum = ChannelRun::load(stream.residual[token] + channel);
#pragma unroll 4
    for (int row = token * picks; row < (token + 1) * picks; ++row) {
      const ChannelRun output = ChannelRun::load(outputs[row] + channel);
      const float weight = pick_weights[row];
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) sum.values[i] += weight * output.values[i];
    }
    sum.store(stream.residual[token] + channel);
    return sum;
  });
}

}  // namespace

void route(const ExpertWeights& experts, PerToken<const float> logits, const ExpertLists& lists, float* pick_weights,
           int* distinct_experts, const Context& context) {
  constexpr int kFewPerLane = 8;
  launch(experts.routed <= kFewPerLane * kWarpSize ? route_kernel<kFewPerLane> : route_kernel<kMaxExperts / kWarpSize>,
         {.grid = dim3(ceil_div(context.tokens.padded, kTokensPerBlock)), .block = dim3(kTokensPerBlock * kWarpSize)},
         context.stream, experts, logits, lists, pick_weights, distinct_experts, context.tokens);
}

void combine(PerToken<const bf16> outputs, const float* pick_weights, int picks, const Stream& stream,
             const NormOutputs& normalized, const Context& context) {
  launch(combine_kernel, block_per_token(context.tokens, stream.hidden), context.stream, outputs, pick_weights, picks,
         stream, normalized, context.tokens);
}

}  // namespace headrace::cuda::wide
