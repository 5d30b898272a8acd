// What a back end's sampler computes. The arithmetic here is shared by the host and the GPU.
//
// For each drawn token, in this order: logprobs are taken from the model's raw distribution; the bias is added, and
// masked and suppressed tokens are removed, the latter unless the mask leaves no others; penalties apply; the
// temperature divides; min-p, top-k and then top-p cut the tail, keeping every token that ties with the last one kept;
// and the token with the largest sum of logit and Gumbel noise wins. At temperature 0 the largest logit wins, and the
// lower id on a tie. Penalties count the drafts before a token as output. A drafter draws with the same temperature,
// cuts and noise, and ignores the rest.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "core/ids.h"
#include "core/portable.h"

namespace headrace {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxBiasedTokens = 1024;
inline constexpr int kMaxSuppressedTokens = 256;
inline constexpr int kMaxStopTokens = 256;

struct Penalties {
  float repetition = 1;  // On tokens of the prompt or the output.
  float presence = 0;    // On tokens of the output.
  float frequency = 0;   // On tokens of the output, once for each time.

  HEADRACE_PORTABLE bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }

  HEADRACE_PORTABLE float apply(float logit, bool in_prompt, uint32_t times_in_output) const {
    if (in_prompt || times_in_output > 0) logit = logit > 0 ? logit / repetition : logit * repetition;
    return times_in_output > 0 ? logit - presence - frequency * static_cast<float>(times_in_output) : logit;
  }
};

// The fixed-size part of a request's sampling settings. Validation keeps every adjusted logit finite.
struct Distribution {
  float temperature = 1;  // 0, or at least 1e-5.
  int top_k = 0;          // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  Penalties penalties;
  uint64_t seed = 0;
};

struct BiasedToken {
  Token token;
  float bias;
};

struct Sampling {
  Distribution distribution;
  std::vector<BiasedToken> biased;  // Distinct tokens.
  std::vector<Token> suppressed;    // Not drawn for any position below `suppressed_until`; never the whole vocabulary.
  int suppressed_until = 0;
  std::vector<Token> stop_tokens;  // Drawing one stops the lane, and so does a draw that is not finite.
};

// Names the noise for the token that will stand at `position`. A draw thus depends on neither the batch nor preemption.
HEADRACE_PORTABLE uint64_t noise_stream(uint64_t seed, int position) {
  return random_bits(random_bits(seed, 0), position);
}

// The winner of a draw has a tiny exponential variate, so that end of the range gets all the precision.
HEADRACE_PORTABLE float gumbel_noise(uint64_t stream, Token token) {
  const float uniform = (static_cast<float>(random_bits(stream, token) >> 16) + 0.5F) * 0x1p-48F;
  return -logf(-log1pf(-fminf(uniform, 1.0F - 0x1p-24F)));
}

// At least gumbel_noise(stream, token), without its logarithms: the noise is below -ln(uniform).
HEADRACE_PORTABLE float noise_ceiling(uint64_t stream, Token token) {
#ifdef __CUDA_ARCH__
  const int zeros = __clzll(random_bits(stream, token));
#else
  const int zeros = std::countl_zero(random_bits(stream, token));
#endif
  return static_cast<float>(zeros + 2) * std::numbers::ln2_v<float>;
}

struct TokenLogprob {
  Token token;
  float logprob;
};

// One position's token, drawn or given, under the model's raw distribution there.
struct ScoredToken {
  Token token;
  float logprob;
  int rank;                           // 1 + the number of tokens with a larger logit.
  int top_count;                      // As many as the row asked for, and at most the vocabulary.
  TokenLogprob top[kMaxTopLogprobs];  // Most likely first, and the lower id on a tie.
  bool finite;                        // False if a logit was NaN or infinite; `token` is valid all the same.
};

}  // namespace headrace
