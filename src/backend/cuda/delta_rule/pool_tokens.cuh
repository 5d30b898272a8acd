// Decoding's way from the caller's arrays to Tokens.
#pragma once

#include "backend/cuda/delta_rule/operands.cuh"
#include "backend/cuda/delta_rule/recurrence.cuh"

namespace headrace::cuda::delta_rule {

inline constexpr int kBeta = kParts;
inline constexpr int kInputs = kParts + 1;

// Where one head of one token starts in each array.
struct TokenSources {
  const uint16_t* of[kInputs];

  __device__ TokenSources(const Operation& operation, int head, int token) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) of[part] = part_of(operation, Part(part), head)[token];
    of[kBeta] = Strided::of(operation.beta, head)[token];
  }
};

// Each of kHeadSize threads makes one channel of kTokens consecutive tokens.
template <int kTokens>
class TokenMaker {
 public:
  __device__ explicit TokenMaker(const Operation& operation) : operation_(operation) {}

  __device__ void load_weights(int head) {
    form_ = {operation_.decay.log_rate, operation_.decay.lower_bound, head};
    bias_ = load_decay_bias(operation_.decay, head, channel());
  }

  // Of `count` tokens from the one that is `skipped` after the sources' on, as far as they fit.
  __device__ void load(const TokenSources& sources, int skipped, int count) {
    const int64_t strides[kInputs] = {operation_.query.stride, operation_.key.stride, operation_.value.stride,
                                      operation_.decay.input.stride, operation_.beta.stride};
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const bool is_vector = i < kDecay || (i == kDecay && operation_.decay.per_channel);
      const uint16_t* source = in_global(sources.of[i]) + skipped * strides[i] + (is_vector ? channel() : 0);
#pragma unroll
      for (int t = 0; t < kTokens; ++t, source += strides[i]) inputs_[t][i] = t < count ? *source : 0;
    }
  }

  // From what was loaded last. Tokens past the count come out as anything.
  __device__ void make(Token* tokens) const {
    float squares[2 * kTokens];
    float decays[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int part = 0; part < kDecay; ++part) {
        const float x = unpack(inputs_[t][part], operation_.type).x;
        tokens[t].parts[part][channel()] = x;
        if (part != kValue) squares[2 * t + part] = __fmul_rn(x, x);
      }
      decays[t] = unpack(inputs_[t][kDecay], operation_.type).x + widen_decay_bias(operation_.decay, bias_);
      tokens[t].beta = widen_beta(operation_, inputs_[t][kBeta]);
    }
    form_.apply(decays);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) tokens[t].parts[kDecay][channel()] = decays[t];
    const unsigned own = channel() % kWarpSize / (kWarpSize / (2 * kTokens));
    reinterpret_cast<float*>(&tokens[own / 2].squares[own % 2])[channel() / kWarpSize] =
        scatter_sums<kWarpSize>(squares);
  }

  __device__ static unsigned channel() { return threadIdx.x % kHeadSize; }

 private:
  const Operation& operation_;
  DecayForm form_;
  uint32_t bias_ = 0;
  uint32_t inputs_[kTokens][kInputs] = {};
};

}  // namespace headrace::cuda::delta_rule
