// The engine's prefill: the convolution and the decay's projection in front of the chunked recurrence, and the gated
// norm behind it.
#include "backend/cuda/delta_rule/mixer.cuh"
#include "backend/cuda/delta_rule/prepare.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace delta_rule {
namespace {

struct MixerRows {
  DeltaRuleArgs args;
  Rows rows;

  __device__ Row row(int index) const { return mixer_row(args, rows, rows.rows[index]); }

  __device__ void list_snapshots(const Plan& plan) const {
    for (int index = threadIdx.x; index < rows.count; index += kPlanThreads) {
      const DeviceRow& row = rows.rows[index];
      if (row.snapshot_count == 0) continue;
      PlannedSnapshot* planned = plan.snapshots;
      for (int earlier = 0; earlier < index; ++earlier) planned += rows.rows[earlier].snapshot_count;
      for (int i = 0; i < row.snapshot_count; ++i) {
        const DeviceSnapshot snapshot = rows.snapshots[row.first_snapshot + i];
        planned[i] = {row.first_token + snapshot.position - row.position, mixer_slot(args, rows, snapshot.state)};
      }
    }
  }
};

// A head's low-rank up projection, in shared memory in the order in which lanes read it.
class UpProjection {
 public:
  // By the whole block, which must then synchronise.
  __device__ void load(const bf16* weights, int head) {
    const int lane = threadIdx.x % kWarpSize;
    for (int tile = threadIdx.x / kWarpSize; tile < kTiles; tile += blockDim.x / kWarpSize) {
      const auto row = RankFragment::load(weights + (head * kHeadSize + channel_of(tile, lane / 4)) * kHeadSize);
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) pieces_[tile][i][lane] = row.pieces[i];
    }
  }

  __device__ void apply(const RankFragment (&tokens)[2], int group, LaneValues& result) const {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) {
        add_dot_products(sums, tokens[0].pieces[i], tokens[1].pieces[i],
                         pieces_[4 * group + tile][i][threadIdx.x % kWarpSize]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) result[i / 2][2 * tile + i % 2] = sums[i];
    }
  }

 private:
  static constexpr int kTiles = kHeadSize / 8;

  uint4 pieces_[kTiles][RankFragment::kPieces][kWarpSize];
};

// A group's inputs to the convolution: the three tokens before the chunk, and then its own.
class GroupInputs {
 public:
  // The lane's channels of the token `offset` after the first that its pair's convolution reads.
  __device__ uint4& of_pair(int part, int offset) {
    return runs_[part][offset % 2][own_pair() + offset / 2][quad_lane()];
  }

  __device__ uint4& before_chunk(int part, int token) { return runs_[part][token % 2][token / 2][quad_lane()]; }

 private:
  uint4 runs_[kConvolvedParts][2][ceil_div(kEarlierTokens + kChunkTokens, 2)]
             [4];  // Even and odd apart, against bank conflicts.
};

// silu(2 h) = h tanh(h) + h. The approximation's error is well below that of the BF16 that the results become.
__device__ void convolve(GroupInputs& inputs, Part part, const float4 (&half_filters)[kLaneChannels][4],
                         LaneValues& result) {
  uint4 tokens[kEarlierTokens + 2];
#pragma unroll
  for (int i = 0; i < kEarlierTokens + 2; ++i) tokens[i] = inputs.of_pair(part, i);
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
    const float4 filter = half_filters[c][quad_lane()];
    const auto input = [&](int token) { return unpack_channel(tokens[token], c); };
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float half =
          filter.x * input(t) + filter.y * input(t + 1) + filter.z * input(t + 2) + filter.w * input(t + 3);
      result[t][c] = half * fast_tanh(half) + half;
    }
  }
}

// A quad fetches its own pair, and the first three quads also a token before the chunk, from the step or the window.
class MixerFront {
 public:
  using Arguments = DeltaRuleArgs;

  struct Weights {
    UpProjection decay_up;
    float4 half_filters[kConvolvedParts][kGroups][kLaneChannels][4];  // The quad's lanes meet different banks.
    float decay_bias[kHeadSize];
  };

  struct Staging {
    GroupInputs inputs[2];
    uint4 decay_down[2][RankFragment::kPieces][kWarpSize];
  };

  __device__ static void load_weights(const DeltaRuleArgs& args, Weights& weights) {
    const int head = blockIdx.x;
    if (args.decay_up != nullptr) weights.decay_up.load(args.decay_up, head);
    const int channel = threadIdx.x;
    if (channel >= kHeadSize) return;
    weights.decay_bias[channel] = mixer_decay_bias(args, head, channel);
#pragma unroll
    for (int part = 0; part < kConvolvedParts; ++part) {
      const float4 filter = reinterpret_cast<const float4*>(args.filters)[Columns(args, head).of(part) + channel];
      weights.half_filters[part][channel / kGroupChannels][channel % kLaneChannels][channel / kLaneChannels % 4] = {
          filter.x / 2, filter.y / 2, filter.z / 2, filter.w / 2};
    }
  }

  __device__ MixerFront(const DeltaRuleArgs& args, const Plan& plan, const Weights& weights, Staging& staging)
      : args_(args),
        plan_(plan),
        weights_(weights),
        staging_(staging),
        columns_(args, blockIdx.x),
        form_(args.decay_log_rate, args.decay_lower_bound, blockIdx.x) {}

  __device__ const DecayForm& decay_form() const { return form_; }
  __device__ Normalizer normalizer() const { return mixer_normalizer(); }
  __device__ float beta(int t) const { return sigmoid(beta_logits_[t]); }

  __device__ void enter(const Chunk& chunk) {
    const Row& row = plan_.rows[chunk.row].row;
    const int earlier = chunk.first + static_cast<int>(min(own_pair(), kEarlierTokens - 1)) - kEarlierTokens;
    if (earlier >= row.first_token) {
      earlier_ = args_.projected[earlier];
    } else {
      earlier_ = row.from ? window_of(args_, row.from, row.position + earlier - row.first_token) : nullptr;
    }
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      pair_[t] = args_.projected[chunk.token(2 * own_pair() + t)];
      beta_logits_[t] = pair_[t][columns_.beta()];
      const bf16* decay = pair_[t] + columns_.decay();
      if (args_.decay_up == nullptr) {
        head_decays_[t] = *decay;
        continue;
      }
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) {
        start_copy(staging_.decay_down[t][i][threadIdx.x % kWarpSize], decay + (4 * i + quad_lane()) * kLaneChannels);
      }
    }
  }

  __device__ void fetch(unsigned group) const {
    GroupInputs& inputs = staging_.inputs[group % 2];
    const bool no_window = earlier_ == nullptr;
#pragma unroll
    for (int part = 0; part < kConvolvedParts; ++part) {
      const int column = columns_.of(part) + lane_channel(group);
#pragma unroll
      for (int t = 0; t < 2; ++t) start_copy(inputs.of_pair(part, kEarlierTokens + t), pair_[t] + column);
      if (own_pair() < kEarlierTokens) {
        start_copy(inputs.before_chunk(part, own_pair()), (no_window ? pair_[0] : earlier_) + column, no_window);
      }
    }
  }

  __device__ void decay_inputs(int group, LaneValues& inputs) const {
    if (args_.decay_up != nullptr) {
      weights_.decay_up.apply({own_decay_down(0), own_decay_down(1)}, group, inputs);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kLaneChannels; ++i) inputs[i % 2][i / 2] = head_decays_[i % 2];
    }
#pragma unroll
    for (int i = 0; i < 2 * kLaneChannels; ++i) {
      inputs[i % 2][i / 2] += weights_.decay_bias[lane_channel(group) + i / 2];
    }
  }

  __device__ void read(int group, LaneValues (&x)[2], uint4 (&packed_values)[2]) const {
    GroupInputs& inputs = staging_.inputs[group % 2];
    LaneValues values;
    convolve(inputs, kValue, weights_.half_filters[kValue][group], values);
#pragma unroll
    for (int t = 0; t < 2; ++t) packed_values[t] = pack_channels(values[t]);
    convolve(inputs, kQuery, weights_.half_filters[kQuery][group], x[kQuery]);
    convolve(inputs, kKey, weights_.half_filters[kKey][group], x[kKey]);
  }

 private:
  __device__ RankFragment own_decay_down(int t) const {
    RankFragment fragment;
#pragma unroll
    for (int i = 0; i < RankFragment::kPieces; ++i) {
      fragment.pieces[i] = staging_.decay_down[t][i][threadIdx.x % kWarpSize];
    }
    return fragment;
  }

  const DeltaRuleArgs& args_;
  const Plan& plan_;
  const Weights& weights_;
  Staging& staging_;
  Columns columns_;
  DecayForm form_;
  const bf16* pair_[2] = {};
  const bf16* earlier_ = nullptr;
  bf16 beta_logits_[2] = {};
  bf16 head_decays_[2] = {};
};

constexpr int kFinishWarps = 8;
constexpr int kFinishBlocksPerMultiprocessor = 2;

struct FinishWeights {
  UpProjection gate_up;
  float norm[kHeadSize];
};

__device__ float mean_square(const uint4 (&outputs)[kGroups][2], int t) {
  float sum = 0;
#pragma unroll
  for (const auto& pair : outputs) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) sum += unpack_channel(pair[t], c) * unpack_channel(pair[t], c);
  }
  return warp_sum<4>(sum) / kHeadSize;
}

template <bool kLowRankGate>
__device__ void finish_chunk(const DeltaRuleArgs& args, const Chunk& chunk, const FinishWeights& weights,
                             ChunkRecord& record) {
  RankFragment gate_inputs[2];  // A full gate's pieces are the lane's channels of each group.
  float scales[2];
  bf16* out[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int token = chunk.token(2 * own_pair() + t);
    gate_inputs[t] = RankFragment::load(args.projected[token] + Columns(args, blockIdx.x).gate());
    scales[t] = record.transition.query_scales[t][own_pair()];
    out[t] = args.out[token] + blockIdx.x * kHeadSize;
  }
  uint4 outputs[kGroups][2];
  load_outputs(record, outputs);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    scales[t] *= fast_rsqrt(scales[t] * scales[t] * mean_square(outputs, t) + args.head_norm.epsilon);
  }

#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    __syncwarp();  // Keeps the compiler from loading the weights of all groups at once, and spilling them.
    LaneValues gates;
    if (kLowRankGate) weights.gate_up.apply(gate_inputs, group, gates);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (!kLowRankGate) unpack_channels(gate_inputs[t].pieces[group], Type::kBFloat16, gates[t]);
      float results[kLaneChannels];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        const float normalised =
            unpack_channel(outputs[group][t], c) * scales[t] * weights.norm[lane_channel(group) + c];
        results[c] = normalised * activate_gate(args, gates[t][c]);
      }
      const uint4 packed = pack_channels(results);
      if (2 * own_pair() + t < chunk.count) *reinterpret_cast<uint4*>(out[t] + lane_channel(group)) = packed;
    }
  }
}

// A warp leaves its head's last inputs before token `end` in the slot's window. Near the row's start some come from the
// window that the row reads, which its end may overwrite. So heads that share a key leave it to the first of them.
__device__ void store_window(const DeltaRuleArgs& args, const Row& row, int end, const Slot& slot) {
  constexpr int kRuns = kHeadSize / kLaneChannels;
  const Columns columns(args, blockIdx.x);
  const bool has_keys = blockIdx.x % (args.heads / args.key_heads) == 0;
  for (int i = threadIdx.x % kWarpSize; i < kEarlierTokens * kConvolvedParts * kRuns; i += kWarpSize) {
    const int part = i / kRuns % kConvolvedParts;
    if (part != kValue && !has_keys) continue;
    const int token = end - row.first_token - 1 - i / kRuns / kConvolvedParts;
    const int column = columns.of(part) + i % kRuns * kLaneChannels;
    uint4 run{};
    if (token >= 0) {
      run = *reinterpret_cast<const uint4*>(args.projected[row.first_token + token] + column);
    } else if (row.from) {
      run = *reinterpret_cast<const uint4*>(window_of(args, row.from, row.position + token) + column);
    }
    *reinterpret_cast<uint4*>(window_of(args, slot, row.position + token) + column) = run;
  }
  __syncwarp();
}

template <bool kLowRankGate>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize, kFinishBlocksPerMultiprocessor)
    finish(const __grid_constant__ DeltaRuleArgs args, const __grid_constant__ Plan plan) {
  __shared__ FinishWeights weights;
  let_next_kernel_start();
  if (kLowRankGate) weights.gate_up.load(args.gate_up, blockIdx.x);
  if (threadIdx.x < kHeadSize) weights.norm[threadIdx.x] = args.head_norm.weight[threadIdx.x];
  __syncthreads();

  // `prepare` has ended, and `recur` reads no window. From the last warp down, since those have the fewest chunks.
  const int warp = blockIdx.y * kFinishWarps + uniform_warp_index();
  const int warps = gridDim.y * kFinishWarps;
  for (int index = warps - 1 - warp; index < plan.row_count; index += warps) {
    const RowPlan& row = plan.rows[index];
    plan.for_each_segment(row, [&](int, int end, const Slot& slot) { store_window(args, row.row, end, slot); });
  }
  plan.for_each_finished_chunk(
      [&](const Chunk& chunk, ChunkRecord& record) { finish_chunk<kLowRankGate>(args, chunk, weights, record); });
}

// Each snapshot needs room for a chunk in the workspace. Rows that have more than this many take several passes.
constexpr int kPassSnapshots = 64;

void run_pass(const DeltaRuleArgs& args, const Rows& rows, int snapshots, cudaStream_t stream) {
  const DeviceRow& last = rows.host_rows[rows.count - 1];
  Carver carver(args.workspace);
  const Plan plan = Plan::carve(carver, args.heads, rows.count, last.first_token + last.token_count, snapshots);
  launch(plan_chunks<MixerRows>, {.grid = 1, .block = kPlanThreads}, stream, MixerRows{args, rows}, plan);
  prepare_chunks<MixerFront>(args, plan, stream);
  recur_over_chunks(plan, page_layout(), stream);
  launch(args.gate_up != nullptr ? finish<true> : finish<false>,
         {.grid = plan.finish_grid(kFinishWarps, kFinishBlocksPerMultiprocessor), .block = kFinishWarps * kWarpSize},
         stream, args, plan);
}

int checked_snapshot_count(const Rows& rows, const DeviceRow& row) {
  invariant(row.snapshot_count <= kPassSnapshots, "a row has too many snapshots");
  for (int i = 0; i < row.snapshot_count; ++i) {
    const int tokens = rows.host_snapshots[row.first_snapshot + i].position - row.position;
    invariant(tokens > 0 && tokens <= row.token_count, "a snapshot follows none of its row's tokens");
  }
  return row.snapshot_count;
}

}  // namespace
}  // namespace delta_rule

size_t delta_rule_workspace_bytes(int heads, const StepLimits& limits) {
  return delta_rule::prefill_workspace_bytes(heads, limits.rows, limits.tokens, delta_rule::kPassSnapshots);
}

void delta_rule_prefill(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace delta_rule;
  for (int first = 0; first < rows.count;) {
    Rows pass = rows;
    pass.rows += first;
    pass.host_rows += first;
    int snapshots = 0;
    for (pass.count = 0; first < rows.count; ++pass.count, ++first) {
      const int more = checked_snapshot_count(rows, rows.host_rows[first]);
      if (snapshots + more > kPassSnapshots) break;
      snapshots += more;
    }
    run_pass(args, pass, snapshots, stream);
  }
}

}  // namespace headrace::cuda
