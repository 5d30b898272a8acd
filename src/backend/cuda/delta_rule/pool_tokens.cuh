// Decoding's way from the caller's arrays to Tokens.
#pragma once

#include "backend/cuda/delta_rule/operands.cuh"
#include "backend/cuda/delta_rule/recurrence.cuh"

namespace headrace::cuda::delta_rule {

// Where one head of one token starts in each array.
struct TokenSources {
  const uint16_t* parts[kParts];
  const uint16_t* beta;

  __device__ TokenSources(const Operation& operation, int head, int token)
      : beta(Strided::of(operation.beta, head)[token]) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part] = part_of(operation, Part(part), head)[token];
  }
};

// Each of kHeadSize threads makes one channel of kTokens consecutive tokens, and the first few also a token's beta.
template <int kTokens>
class TokenMaker {
 public:
  __device__ explicit TokenMaker(const Operation& operation) : operation_(operation) {}

  // Of `count` tokens from the one that is `skipped` after the sources' on, as far as they fit.
  __device__ void load(const TokenSources& sources, int skipped, int count) {
    const int64_t strides[kParts] = {operation_.query.stride, operation_.key.stride, operation_.value.stride,
                                     operation_.decay.input.stride};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const bool is_vector = part != kDecay || operation_.decay.per_channel;
      const uint16_t* source = in_global(sources.parts[part]) + skipped * strides[part] + (is_vector ? channel() : 0);
#pragma unroll
      for (int t = 0; t < kTokens; ++t, source += strides[part]) inputs_[t][part] = t < count ? *source : 0;
    }
    const int t = channel();
    beta_ = t < min(count, kTokens) ? in_global(sources.beta)[(skipped + t) * operation_.beta.stride] : 0;
  }

  // From what was loaded last. Tokens past the count come out as anything.
  __device__ void make(const DecayForm& form, DecayBias bias, Token* tokens) const {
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
      decays[t] = unpack(inputs_[t][kDecay], operation_.type).x + bias.widen(operation_.decay);
    }
    const float beta = widen_beta(operation_, beta_);
    if (channel() < kTokens) tokens[channel()].beta = beta;
    form.apply(decays);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) tokens[t].parts[kDecay][channel()] = decays[t];
    const unsigned own = channel() % kWarpSize / (kWarpSize / (2 * kTokens));
    reinterpret_cast<float*>(&tokens[own / 2].squares[own % 2])[channel() / kWarpSize] =
        scatter_sums<kWarpSize>(squares);
  }

  __device__ static unsigned channel() { return threadIdx.x % kHeadSize; }

 private:
  const Operation& operation_;
  uint32_t inputs_[kTokens][kParts] = {};
  uint32_t beta_ = 0;
};

}  // namespace headrace::cuda::delta_rule
