// The bare operation for a few tokens a row. Tokens pass through shared memory in rounds, and the inputs of one round
// are on their way while the state takes the round before.
#include "backend/cuda/delta_rule/operands.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kRoundTokens = 4;
constexpr int kSingleRowBlocks = 3;  // On a multiprocessor.

struct Round {
  Token tokens[kRoundTokens];
  alignas(16) float scalars[kRoundTokens][kParts];  // The scales of the query and the key, and with the value beta.
};

// A warp prepares one part of some of a round's tokens, four channels to a lane.
template <int kWarps>
class RoundMaker {
 public:
  __device__ RoundMaker(const Operation& operation, int head)
      : operation_(operation),
        warp_(uniform_warp_index()),
        source_(part_of(operation, part(), head)),
        beta_source_(Strided::of(operation.beta, head)),
        form_(operation.decay.log_rate, operation.decay.lower_bound, head) {
#pragma unroll
    for (int c = 0; c < 4; ++c) bias_[c] = load_decay_bias(operation.decay, head, channel() + c);
  }

  // Of the round that starts at the row's token `first`.
  __device__ void load(const Row& row, int first) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const bool exists = first + slot(i) < row.token_count;
      const int token = row.first_token + first + slot(i);
      const uint16_t* scalar = is_one_decay() ? source_[token] : beta_source_[token];
      if (exists && !is_one_decay()) inputs_[i] = *reinterpret_cast<const uint2*>(source_[token] + channel());
      if (exists) scalars_[i] = *in_global(scalar);
    }
  }

  // From what was loaded last. Tokens past the row's end come out as anything.
  __device__ void make(Round& round) const {
    float x[kTurns * 4];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const uint32_t both = scalars_[i] * 0x10001U;
      const float2 low = unpack(is_one_decay() ? both : inputs_[i].x, operation_.type);
      const float2 high = unpack(is_one_decay() ? both : inputs_[i].y, operation_.type);
      x[4 * i] = low.x, x[4 * i + 1] = low.y, x[4 * i + 2] = high.x, x[4 * i + 3] = high.y;
    }
    if (part() == kDecay) {
#pragma unroll
      for (int i = 0; i < kTurns * 4; ++i) x[i] += widen_decay_bias(operation_.decay, bias_[i % 4]);
      form_.apply(x);
    } else {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const float scalar = scalar_of(x + 4 * i, scalars_[i]);
        if (channel() == 0) round.scalars[slot(i)][part()] = scalar;
      }
    }
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      *reinterpret_cast<float4*>(round.tokens[slot(i)].parts[part()] + channel()) = {x[4 * i], x[4 * i + 1],
                                                                                     x[4 * i + 2], x[4 * i + 3]};
    }
  }

 private:
  static constexpr int kTurns = kRoundTokens * kParts / kWarps;

  // Neighbouring warps share a part, so that each scheduler gets its share of the decays.
  __device__ Part part() const { return Part(warp_ / (kWarps / kParts)); }
  __device__ int slot(int turn) const { return warp_ % (kWarps / kParts) * kTurns + turn; }
  __device__ static int channel() { return threadIdx.x % kWarpSize * 4; }
  __device__ bool is_one_decay() const { return part() == kDecay && !operation_.decay.per_channel; }

  __device__ float scalar_of(const float* x, uint32_t beta) const {
    const float squares = warp_sum(__fmaf_rn(x[3], x[3], __fmaf_rn(x[2], x[2], __fmaf_rn(x[1], x[1], x[0] * x[0]))));
    const Normalizer normalizer{operation_.normalize, operation_.scale};
    const float scale = part() == kQuery ? normalizer.query(squares) : normalizer.key(squares);
    return part() == kValue ? widen_beta(operation_, beta) : scale;
  }

  const Operation& operation_;
  int warp_;
  Strided source_, beta_source_;
  DecayForm form_;
  uint32_t bias_[4];
  uint2 inputs_[kTurns] = {};
  uint32_t scalars_[kTurns] = {};  // A head's one decay, or else beta.
};

template <typename Source>
struct Shared {
  typename Source::Shared source;
  Round rounds[2];  // A warp can be one round ahead of another.
};

// The kernels before this one may still be changing the indices and the state, so what is found here is only a hint.
template <typename Source>
__device__ void prefetch_first_row(const Operation& operation) {
  const Indices read = operation.batch.read;
  const int row = blockIdx.y;
  const Slot slot =
      operation.pool.at(read ? load_from_l2(static_cast<const int*>(read.data) + row * (read.wide ? 2 : 1)) : row);
  if (!slot) return;
  const StateLayout layout = StateLayout::of(operation.pool);
  const int value_bytes = kHeadSize * bytes_of(layout.type);
  prefetch_to_l2(layout.state(slot, Source::head()) + Source::first_value() * value_bytes,
                 Source::kOwned * value_bytes);
  if (slot.rings != nullptr && Source::first_value() == 0) prefetch_to_l2(slot.rings + Source::head(), sizeof(Ring));
}

template <typename Source>
__global__ void __launch_bounds__(Source::kStateThreads, Source::kCluster > 1 ? kSingleRowBlocks : 1)
    decode_pool(const __grid_constant__ Operation operation, const __grid_constant__ TokenStates token_states) {
  auto& shared = dynamic_shared<Shared<Source>>();
  if (threadIdx.x == 0) prefetch_first_row<Source>(operation);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int head = Source::head();
  const StateLayout layout = StateLayout::of(operation.pool);
  typename Source::Tile state(Source::first_value());
  RoundMaker<Source::kStateThreads / kWarpSize> maker(operation, head);
  const auto row_at = [&](int index) { return load_row(operation.batch, operation.pool, index); };
  Source source(shared.source, operation.batch.rows, layout, row_at, state);
  maker.load(source.row(0), 0);

  unsigned rounds = 0;
  for (int i = 0; i < source.count(); ++i) {
    const HeadRow& row = source.row(i);
    const int count = row.token_count;
    Record* record = nullptr;
    for (int first = 0; first == 0 || first < count; first += kRoundTokens) {
      Round& round = shared.rounds[rounds++ % 2];
      maker.make(round);
      if (first + kRoundTokens < count) {
        maker.load(row, first + kRoundTokens);
      } else if (i + 1 < source.count()) {
        maker.load(source.row(i + 1), 0);
      }
      if (first == 0) {
        source.take(i, state);
        record = row.begin(state, layout, head);
      } else {
        __syncthreads();
      }

      uint16_t* out = output_of(operation, row.first_token + first, head) + state.own_value();
      const auto step = [&](int t) {
        const float* scalars = round.scalars[t];
        const float output = state.step(round.tokens[t], {scalars[kQuery], scalars[kKey], scalars[kValue]}, record);
        if (record != nullptr) ++record;
        return output;
      };
      const auto store_output = [&](int t, float output) {
        if (state.is_owner()) out[t * operation.out.stride] = pack(output, 0, operation.type);
      };
      if (count - first >= kRoundTokens && first >= token_states.tokens) {
        // Unrolled, the sums of one output overlap the next step.
        float outputs[kRoundTokens];
#pragma unroll
        for (int t = 0; t < kRoundTokens; ++t) outputs[t] = step(t);
#pragma unroll
        for (int t = 0; t < kRoundTokens; ++t) store_output(t, outputs[t]);
        continue;
      }
#pragma unroll 1
      for (int t = 0; t < min(count - first, kRoundTokens); ++t) {
        store_output(t, step(t));
        if (first + t >= token_states.tokens) continue;
        std::byte* kept = token_states.at(operation.pool, operation.heads, source.index(i), first + t, head);
        if (kept != nullptr) state.store(in_global(kept), layout.type);
      }
    }
    row.end(state, layout, head);
  }
}

template <typename Source>
void launch_decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  launch(decode_pool<Source>,
         {.grid = Source::grid(operation.heads, operation.batch.rows),
          .block = Source::kStateThreads,
          .shared_bytes = sizeof(Shared<Source>),
          .cluster = operation.pool.rings != nullptr ? Source::kCluster : 1U},
         stream, operation, token_states);
}

}  // namespace

void decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  // Whether all blocks are resident at once. Only a ring needs them to form clusters, which pack less well.
  const int resident =
      (operation.pool.rings != nullptr ? kSingleRowBlocks - 1 : kSingleRowBlocks) * multiprocessor_count();
  const bool few = int64_t{operation.batch.rows} * operation.heads * SingleRow::kCluster <= resident;
  (few ? launch_decode<SingleRow> : launch_decode<RowStream>)(operation, token_states, stream);
}

}  // namespace headrace::cuda::delta_rule
