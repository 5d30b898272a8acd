#include "backend/cuda/runtime/router.cuh"
#include "backend/cuda/wide/normalize.cuh"
#include "backend/cuda/wide/routing.h"

namespace headrace::cuda::wide {
namespace {

constexpr int kTokensPerBlock = 4;

// By a whole warp, into shared memory.
__device__ const float* add_parts(const Logits& logits, int token, int width) {
  extern __shared__ float4 block_logits[];
  float4* const sums = block_logits + threadIdx.x / kWarpSize * (width / 4);
#pragma unroll 2
  for (int i = lane_index(); i < width / 4; i += kWarpSize) {
    float4 parts[kMaxLogitParts] = {};
#pragma unroll
    for (int part = 0; part < kMaxLogitParts; ++part) {
      if (part < logits.count)
        parts[part] = reinterpret_cast<const float4*>(logits.parts[token * logits.count + part])[i];
    }
    float4 sum = {};
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    sums[i] = sum;
  }
  __syncwarp();
  return &sums->x;
}

// One warp for each token.
template <int kPerLane>
__global__ void route_kernel(ExpertWeights experts, Logits logits, Picks picks, int* distinct_experts,
                             TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x * kTokensPerBlock + threadIdx.x / kWarpSize);
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (!begin_token(tokens, token)) return;

  const Pick pick = pick_experts<kPerLane>(experts, add_parts(logits, token, experts.router.rows));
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
  if (row == 0) clear_counters(cleared);
  if (place == 0 && threadIdx.x == 0) lists.sizes[group].value = count;
  if (place >= count) return;
  if (threadIdx.x == 0) lists.rows[row] = row;
  encode_row(batches.rows, width, encoded, row);
}

// The rows that one token adds up.
struct TermList {
  const bf16* rows[kWarpSize];
  float weights[kWarpSize];
  int count;

  // By a whole warp.
  __device__ void gather(const Combination& combination, int token) {
    const int lane = lane_index();
    const bool is_picked = lane < combination.picked.count;
    const Terms terms = is_picked ? combination.picked : combination.shared;
    const int term = is_picked ? lane : lane - combination.picked.count;
    const int row = token * terms.count + term;
    const float weight = term < terms.count ? load_from_l2(&terms.weights[row]) : 0.0F;
    const unsigned present = __ballot_sync(kAllLanes, weight != 0);
    if (lane == 0) count = __popc(present);
    if (weight == 0) return;
    const int place = __popc(present & ((1U << lane) - 1));
    rows[place] = terms.rows[row];
    weights[place] = weight;
  }

  __device__ void add_to(ChannelRun& sum, int channel) const {
    constexpr int kInFlight = 5;
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      uint4 words[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < count) words[i] = __ldcs(reinterpret_cast<const uint4*>(rows[first + i] + channel));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < count) sum.add(weights[first + i], ChannelRun::unpack(words[i]));
      }
    }
  }
};

__global__ void combine_kernel(Combination combination, Stream stream, Encodings normalized, TokenCount tokens) {
  __shared__ TermList terms;
  const int token = static_cast<int>(blockIdx.x);
  prefetch_norm(stream);
  if (threadIdx.x < kWarpSize) terms.gather(combination, token);
  if (!begin_token(tokens, token)) return;
  __syncthreads();
  // A thread with several runs reads its sums back.
  const bool stores = !combination.overwrites || stream.hidden > blockDim.x * kRunLength;
  normalize_token(stream, normalized, token, [&](int channel) {
    ChannelRun sum = combination.overwrites ? ChannelRun{} : ChannelRun::load(stream.residual[token] + channel);
    terms.add_to(sum, channel);
    if (stores) sum.store(stream.residual[token] + channel);
    return sum;
  });
}

}  // namespace

void route(const ExpertWeights& experts, const Logits& logits, const Picks& picks, int* distinct_experts,
           const Context& context) {
  const int per_lane = ceil_div(experts.routed, kWarpSize);
  launch(per_lane <= 8    ? route_kernel<8>
         : per_lane <= 16 ? route_kernel<16>
                          : route_kernel<kMaxExperts / kWarpSize>,
         {.grid = dim3(ceil_div(context.tokens.padded, kTokensPerBlock)),
          .block = dim3(kTokensPerBlock * kWarpSize),
          .shared_bytes = sizeof(float) * kTokensPerBlock * experts.router.rows},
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
  launch(combine_kernel, block_per_token(context.tokens, stream.hidden), context.stream, combination, stream,
         normalized, context.tokens);
}

}  // namespace headrace::cuda::wide
