// The bare operation for a few tokens a row. Tokens pass through shared memory in rounds, and the inputs of one round
// are on their way while the state takes the round before.
#include "backend/cuda/delta_rule/operands.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kRoundTokens = 4;

struct Round {
  Token tokens[kRoundTokens];
  TokenScalars scalars[kRoundTokens];
};

// A warp prepares one part of some of a round's tokens, four channels to a lane.
template <int kWarps>
class RoundMaker {
 public:
  __device__ RoundMaker(const Operation& operation, int head)
      : operation_(operation),
        head_(head),
        warp_(uniform_warp_index()),
        form_(operation.decay.log_rate, operation.decay.lower_bound, head) {
#pragma unroll
    for (int c = 0; c < 4; ++c) bias_[c] = part() == kDecay ? decay_bias(operation, head, channel() + c) : 0.0F;
  }

  // Of the round that starts at the row's token `first`.
  __device__ void load(const Row& row, int first) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (first + slot(i) >= row.token_count) continue;
      const int token = row.first_token + first + slot(i);
      const uint16_t* input = part_of(operation_, part(), token, head_);
      if (is_one_decay()) {
        inputs_[i].x = *input;
      } else {
        inputs_[i] = *reinterpret_cast<const uint2*>(input + channel());
      }
      if (part() == kValue) betas_[i] = *beta_of(operation_, token, head_);
    }
  }

  // From what was loaded last. Tokens past the row's end come out as anything.
  __device__ void make(Round& round) const {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const float2 low = unpack(inputs_[i].x, operation_.type);
      const float2 high = unpack(inputs_[i].y, operation_.type);
      float x[4] = {low.x, low.y, high.x, high.y};
      if (part() == kDecay) {
#pragma unroll
        for (int c = 0; c < 4; ++c) x[c] = (is_one_decay() ? low.x : x[c]) + bias_[c];
        form_.apply(x);
      } else {
        store_scalar(x, betas_[i], round.scalars[slot(i)]);
      }
      *reinterpret_cast<float4*>(round.tokens[slot(i)].parts[part()] + channel()) = {x[0], x[1], x[2], x[3]};
    }
  }

 private:
  static constexpr int kTurns = kRoundTokens * kParts / kWarps;

  // Neighbouring warps share a part, so that each scheduler gets its share of the decays.
  __device__ Part part() const { return Part(warp_ / (kWarps / kParts)); }
  __device__ int slot(int turn) const { return warp_ % (kWarps / kParts) * kTurns + turn; }
  __device__ static int channel() { return threadIdx.x % kWarpSize * 4; }
  __device__ bool is_one_decay() const { return part() == kDecay && !operation_.decay.per_channel; }

  __device__ void store_scalar(const float (&x)[4], uint32_t beta, TokenScalars& scalars) const {
    if (part() == kValue) {
      if (channel() == 0) scalars.beta = widen_beta(operation_, beta);
      return;
    }
    const float squares = warp_sum(__fmaf_rn(x[3], x[3], __fmaf_rn(x[2], x[2], __fmaf_rn(x[1], x[1], x[0] * x[0]))));
    const Normalizer normalizer{operation_.normalize, operation_.scale};
    if (channel() != 0) return;
    if (part() == kQuery) {
      scalars.query_scale = normalizer.query(squares);
    } else {
      scalars.key_scale = normalizer.key(squares);
    }
  }

  const Operation& operation_;
  int head_;
  int warp_;
  DecayForm form_;
  float bias_[4];
  uint2 inputs_[kTurns] = {};
  uint32_t betas_[kTurns] = {};
};

template <typename Source>
struct Shared {
  typename Source::Shared source;
  Round rounds[2];  // A warp can be one round ahead of another.
};

template <typename Source>
__global__ void __launch_bounds__(Source::kStateThreads)
    decode_pool(const __grid_constant__ Operation operation, const __grid_constant__ TokenStates token_states) {
  auto& shared = dynamic_shared<Shared<Source>>();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int head = Source::head();
  const StateLayout layout = StateLayout::of(operation.pool);
  typename Source::Tile state(Source::first_value());
  RoundMaker<Source::kStateThreads / kWarpSize> maker(operation, head);
  const auto row_at = [&](int index) { return operation.batch.row(operation.pool, index); };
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
#pragma unroll 1
      for (int t = 0; t < min(count - first, kRoundTokens); ++t, out += operation.out.stride) {
        const float output = state.step(round.tokens[t], round.scalars[t], record);
        if (record != nullptr) ++record;
        if (state.is_owner()) *out = pack(output, 0, operation.type);
        std::byte* kept = token_states.at(operation.pool, operation.heads, source.index(i), first + t, head);
        if (kept != nullptr) state.store(kept, layout.type);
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
          .cluster = Source::kCluster},
         stream, operation, token_states);
}

}  // namespace

void decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  const bool few = int64_t{operation.batch.rows} * operation.heads * SingleRow::kCluster <= 2 * multiprocessor_count();
  (few ? launch_decode<SingleRow> : launch_decode<RowStream>)(operation, token_states, stream);
}

}  // namespace headrace::cuda::delta_rule
