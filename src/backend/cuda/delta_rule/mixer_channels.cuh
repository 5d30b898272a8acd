// Decoding's way from a row's projections to the channels of its tokens: the convolution, the decay and the gate.
#pragma once

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/mixer.cuh"
#include "backend/cuda/delta_rule/recurrence.cuh"

namespace headrace::cuda::delta_rule {

// One head of a row's tokens. A block has all of the query, key and decay, and its own share of the values and gates.
template <int kTokens>
struct Channels {
  Token tokens[kTokens];
  float gates[kTokens][kHeadSize];  // Times the norm's weight.
};

inline constexpr int kRunValues = sizeof(uint4) / sizeof(bf16);

// What one head reads of a token's projection. A single value comes with the aligned run that it lies in.
struct alignas(uint4) HeadInput {
  enum Vector { kGate = kConvolvedParts, kDecayInput, kVectors };

  bf16 vectors[kVectors][kHeadSize];
  bf16 betas[kRunValues];
};

inline constexpr int kInputRuns = sizeof(HeadInput) / sizeof(uint4);

// The tokens before a row, of which only the convolved parts count, and then its own.
template <int kTokens>
using RowInputs = HeadInput[kEarlierTokens + kTokens];

// Copies one run of a row's HeadInputs: from the window or the projections, and on to the window. Of kTurns threads
// that have the same run, each takes every kTurns-th token.
template <int kTurns>
class RunCopier {
 public:
  // Copiers past the last turn do nothing.
  __device__ RunCopier(const DeltaRuleArgs& args, int head, unsigned index) : args_(args), index_(index) {
    const Columns columns(args, head);
    const int vector = run() / kVectorRuns;
    int start = columns.of(vector);
    if (vector >= HeadInput::kGate) start = columns.gate();
    if (vector >= HeadInput::kDecayInput) start = columns.decay();
    if (vector >= HeadInput::kVectors) start = columns.beta();
    const bool is_spare = vector == HeadInput::kDecayInput && args.decay_up == nullptr && channel() > 0;
    column_ = turn() >= kTurns || is_spare ? kNone : start / kRunValues * kRunValues + channel();
  }

  __device__ void request_window(const Row& row, HeadInput* inputs) const {
    static_assert(kTurns >= kEarlierTokens);
    if (!is_convolved() || turn() >= kEarlierTokens) return;
    const bf16* window = window_of(args_, row.from ? row.from : row.to, row.position - kEarlierTokens + turn());
    start_copy(own_run(inputs[turn()]), window + column_, !row.from);
  }

  template <int kTokens>
  __device__ void request_tokens(const Row& row, HeadInput* inputs) const {
    const bf16* from = args_.projected[row.first_token + turn()] + column_;
#pragma unroll
    for (int t = 0; t < kTokens; t += kTurns, from += kTurns * args_.projected.stride) {
      if (column_ != kNone && t + turn() < row.token_count)
        start_copy(own_run(inputs[kEarlierTokens + t + turn()]), from);
    }
  }

  // Of some of the head's channels, once the inputs have arrived. Heads that share a key all store the same values, in
  // rows of the window that none of them reads.
  __device__ void store_window(const Row& row, HeadInput* inputs, int first_channel, unsigned channels) const {
    if (!is_convolved() || channel() - first_channel >= channels) return;
    const int first = row.from.state == row.to.state ? 0 : -kEarlierTokens;
#pragma unroll 1
    for (int t = first + turn(); t < row.token_count; t += kTurns) {
      *reinterpret_cast<uint4*>(window_of(args_, row.to, row.position + t) + column_) =
          own_run(inputs[kEarlierTokens + t]);
    }
  }

 private:
  static constexpr int kVectorRuns = kHeadSize / kRunValues;
  static constexpr int kNone = -1;

  __device__ unsigned run() const { return index_ % kInputRuns; }
  __device__ int turn() const { return index_ / kInputRuns; }
  __device__ int channel() const { return run() % kVectorRuns * kRunValues; }
  __device__ uint4& own_run(HeadInput& input) const { return reinterpret_cast<uint4*>(&input)[run()]; }
  __device__ bool is_convolved() const { return run() < kConvolvedParts * kVectorRuns && column_ != kNone; }

  const DeltaRuleArgs& args_;
  unsigned index_;
  int column_;
};

// A thread's share of the way from RowInputs to Channels, with the weights for it in registers. Each warp makes 16
// channels of the decay or the gate, for all tokens in one tensor-core tile, and most threads convolve one channel.
template <int kOwned>
class ChannelMaker {
 public:
  static constexpr int kThreads = 2 * (kHeadSize + kOwned);

  __device__ ChannelMaker(const DeltaRuleArgs& args, int head, int first_value)
      : args_(args), form_(args.decay_log_rate, args.decay_lower_bound, head), head_(head) {
    convolved_ = (threadIdx.x + (part() == kValue ? first_value : 0)) % kHeadSize;
    if (convolves())
      filter_ = reinterpret_cast<const float4*>(args.filters)[Columns(args, head).of(part()) + convolved_];
    projected_ = threadIdx.x / 4 * 2 + (is_gate() ? first_value - kHeadSize : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      constants_[i] = is_gate() ? args.head_norm.weight[projected_ + i] : mixer_decay_bias(args, head, projected_ + i);
      if (up() != nullptr) weights_[i] = RankFragment::load(up() + (head * kHeadSize + projected_ + i) * kHeadSize);
    }
  }

  // The block must synchronise before it reads the channels.
  template <int kTokens>
  __device__ void make(const RowInputs<kTokens>& inputs, int count, Channels<kTokens>& channels) const {
    if (count == 1) return make<1>(inputs, channels.tokens, channels.gates);
    if (kTokens > 4 && count <= 4) return make<4>(inputs, channels.tokens, channels.gates);
    make<kTokens>(inputs, channels.tokens, channels.gates);
  }

 private:
  using Gates = float[kHeadSize];

  __device__ static unsigned part() { return threadIdx.x / kHeadSize; }
  __device__ static bool is_gate() { return threadIdx.x >= 2 * kHeadSize; }
  __device__ static int vector() { return is_gate() ? HeadInput::kGate : HeadInput::kDecayInput; }
  __device__ static bool convolves() { return threadIdx.x < 2 * kHeadSize + kOwned; }
  __device__ const bf16* up() const { return is_gate() ? args_.gate_up : args_.decay_up; }

  // Tokens past the row's end come out as anything. There is no branch at first, so that the waits overlap.
  template <int kTokens>
  __device__ void make(const HeadInput* inputs, Token* tokens, Gates* gates) const {
    float tile[4];
    project<kTokens>(inputs + kEarlierTokens, tile);
    const unsigned t = threadIdx.x % kTokens;
    const float beta = sigmoid(inputs[kEarlierTokens + t].betas[head_ % kRunValues]);
    convolve<kTokens>(inputs, tokens);
    tokens[t].beta = beta;
    make_decays_or_gates<kTokens>(inputs + kEarlierTokens, tile, tokens, gates);
  }

  template <int kTokens>
  __device__ void convolve(const HeadInput* inputs, Token* tokens) const {
    float x[kEarlierTokens + kTokens];
#pragma unroll
    for (int i = 0; i < kEarlierTokens + kTokens; ++i) x[i] = inputs[i].vectors[part()][convolved_];
    float squares[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float sum = filter_.x * x[t] + filter_.y * x[t + 1] + filter_.z * x[t + 2] + filter_.w * x[t + 3];
      const float convolved = silu(sum);
      if (convolves()) tokens[t].parts[part()][convolved_] = convolved;
      squares[t] = __fmul_rn(convolved, convolved);
    }
    const float total = scatter_sums<kWarpSize>(squares);
    constexpr int kCopies = kWarpSize / kTokens;
    if (part() < kValue) {
      reinterpret_cast<float*>(tokens[threadIdx.x % kWarpSize / kCopies].squares)[threadIdx.x / kWarpSize] = total;
    }
  }

  // A quad has two channels, and its lanes the tokens in turn.
  template <int kTokens>
  __device__ void make_decays_or_gates(const HeadInput* inputs, const float (&tile)[4], Token* tokens,
                                       Gates* gates) const {
#pragma unroll
    for (int turn = 0; turn < ceil_div(kTokens, 4); ++turn) {
      const unsigned t = (4 * turn + threadIdx.x % 4) % kTokens;
      float x[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        x[i] = up() != nullptr ? tile[2 * i + turn]
                               : float{inputs[t].vectors[vector()][is_gate() ? projected_ + i : head_ % kRunValues]};
      }
      if (is_gate()) {
        for (int i = 0; i < 2; ++i) x[i] = constants_[i] * activate_gate(args_, x[i]);
      } else {
        for (int i = 0; i < 2; ++i) x[i] += constants_[i];
        form_.apply(x);
      }
      float* made = is_gate() ? gates[t] : tokens[t].parts[kDecay];
      if (threadIdx.x % 4 < kTokens) *reinterpret_cast<float2*>(made + projected_) = {x[0], x[1]};
    }
  }

  // In two chains, which halves the wait. Without an up projection the result is anything.
  template <int kTokens>
  __device__ void project(const HeadInput* inputs, float (&tile)[4]) const {
    const unsigned column = threadIdx.x % kWarpSize / 4;
    const auto input = RankFragment::load(inputs[(column / 2 + column % 2 * 4) % kTokens].vectors[vector()]);
    float chains[2][4] = {};
#pragma unroll
    for (int i = 0; i < RankFragment::kPieces; ++i) {
      add_dot_products(chains[i % 2], weights_[0].pieces[i], weights_[1].pieces[i], input.pieces[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[i] = chains[0][i] + chains[1][i];
  }

  const DeltaRuleArgs& args_;
  DecayForm form_;
  RankFragment weights_[2] = {};
  float4 filter_{};
  float constants_[2];  // The decay's bias or the norm's weight.
  int head_;
  int convolved_, projected_;  // Channels of the head: one, and the first of two.
};

}  // namespace headrace::cuda::delta_rule
