#include "backend/cuda/runtime/router.cuh"
#include "backend/cuda/wide/normalize.cuh"
#include "backend/cuda/wide/routing.h"

namespace headrace::cuda::wide {
namespace {

constexpr int kTokensPerBlock = 4;

// One warp for each token.
template <int kPerLane>
__global__ void route_kernel(ExpertWeights experts, PerToken<const float> logits, Picks picks, int* distinct_experts,
                             TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x * kTokensPerBlock + threadIdx.x / kWarpSize);
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (!begin_token(tokens, token)) return;

  const Pick pick = pick_experts<kPerLane>(experts, logits[token]);
  if (lane == experts.active && picks.shared_weights != nullptr) picks.shared_weights[token] = pick.weight;
  if (lane >= experts.picks()) return;

  const int row = token * experts.picks() + lane;
  const int group = place_of(experts, pick.expert);
  const bool is_routed = lane < experts.active;
  const bool scales_input = is_routed && experts.scales_input;
  picks.weights[row] = group == ExpertWeights::kAbsent ? 0.0F : scales_input ? 1.0F : pick.weight;
  if (group == ExpertWeights::kAbsent) return;
  if (experts.scales_input) picks.input_factors[row] = scales_input ? pick.weight : 1.0F;

  const ExpertLists& lists = picks.lists;
  int place = token;  // In the shared expert's list, which needs no atomics.
  if (is_routed) {
    place = atomicAdd(&lists.sizes[group].value, 1);
    if (place == 0) atomicAdd(distinct_experts, 1);
  } else if (token == 0) {
    lists.sizes[group].value = live_count(tokens);
  }
  lists.rows[group * lists.capacity + place] = row;
}

// One block for each place in each group's batch.
__global__ void list_batches_kernel(ExpertBatches batches, int width, ExpertLists lists, Encodings encoded,
                                    std::span<Counter> cleared) {
  const int place = static_cast<int>(blockIdx.x);
  const int group = static_cast<int>(blockIdx.y);
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int count = batches.counts[group];
  const int row = group * batches.capacity + place;
  if (row == 0 && threadIdx.x < cleared.size()) cleared[threadIdx.x].value = 0;
  if (place == 0 && threadIdx.x == 0) lists.sizes[group].value = count;
  if (place >= count) return;
  if (threadIdx.x == 0) lists.rows[row] = row;
  encode_row(batches.rows, width, encoded, row);
}

template <bool kHasAbsent>
__device__ void add_terms(const Terms& terms, int token, int channel, ChannelRun& sum) {
#pragma unroll 4
  for (int row = token * terms.count; row < (token + 1) * terms.count; ++row) {
    const float weight = terms.weights[row];
    const ChannelRun term = kHasAbsent && weight == 0 ? ChannelRun{} : ChannelRun::load(terms.rows[row] + channel);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) sum.values[i] += weight * term.values[i];
  }
}

// kPlain serves most models with fewer registers: all experts are held and stacked, and add to the stream.
template <bool kPlain>
__global__ void combine_kernel(Combination combination, Stream stream, Encodings normalized, TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x);
  prefetch_norm(stream);
  if (!begin_token(tokens, token)) return;
  normalize_token(stream, normalized, token, [&](int channel) {
    ChannelRun sum =
        !kPlain && combination.overwrites ? ChannelRun{} : ChannelRun::load(stream.residual[token] + channel);
    add_terms<!kPlain>(combination.picked, token, channel, sum);
    if constexpr (!kPlain) add_terms<false>(combination.shared, token, channel, sum);
    sum.store(stream.residual[token] + channel);
    return sum;
  });
}

}  // namespace

void route(const ExpertWeights& experts, PerToken<const float> logits, const Picks& picks, int* distinct_experts,
           const Context& context) {
  constexpr int kFewPerLane = 8;
  launch(experts.routed <= kFewPerLane * kWarpSize ? route_kernel<kFewPerLane> : route_kernel<kMaxExperts / kWarpSize>,
         {.grid = dim3(ceil_div(context.tokens.padded, kTokensPerBlock)), .block = dim3(kTokensPerBlock * kWarpSize)},
         context.stream, experts, logits, picks, distinct_experts, context.tokens);
}

void list_batches(const Mlp& mlps, const ExpertBatches& batches, const ExpertLists& lists, const Encodings& encoded,
                  std::span<Counter> cleared, const Context& context) {
  LaunchShape shape = block_per_token({.padded = batches.capacity}, mlps.gate_up.cols);
  shape.grid.y = mlps.gate_up.groups;
  launch(list_batches_kernel, shape, context.stream, batches, mlps.gate_up.cols, lists, encoded, cleared);
}

void combine(const Combination& combination, const Stream& stream, const Encodings& normalized,
             const Context& context) {
  const bool is_plain = !combination.has_absent && !combination.overwrites && combination.shared.count == 0;
  launch(is_plain ? combine_kernel<true> : combine_kernel<false>, block_per_token(context.tokens, stream.hidden),
         context.stream, combination, stream, normalized, context.tokens);
}

}  // namespace headrace::cuda::wide
