// Draws and scores tokens as backend/sampling.h lays down.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <unordered_map>

#include "backend/sampling.h"

namespace headrace::cpu {

// One position's raw logits, with two rows of scratch as long as they are.
struct LogitRow {
  std::span<const float> logits;
  float* adjusted;
  float* weights;
};

// The logit of a token that cannot be drawn. It is finite so that the row still has a finite maximum.
inline constexpr float kRemoved = std::numeric_limits<float>::lowest();

using Mask = std::span<const uint32_t>;  // As in core/constraint.h.

ScoredToken score_token(const LogitRow& row, Token token, int top_logprobs);

// One sequence's settings, and what it has seen.
class Sampler {
 public:
  Sampler() = default;
  Sampler(Sampling sampling, std::span<const Token> prompt, std::span<const Token> output);

  // Draws the token that will stand at `position`. An empty mask allows every token.
  ScoredToken draw(const LogitRow& row, int position, Mask mask, std::optional<int> top_logprobs);

  // Draws as a drafter does. It returns some token even if the logits are not finite.
  Token draft(const LogitRow& row, int position) const;

  bool stops_at(Token token) const;

 private:
  struct History {
    bool in_prompt = false;
    uint32_t times_in_output = 0;
  };

  std::span<const float> adjust(const LogitRow& row, int position, Mask mask) const;
  bool allows_unsuppressed(Mask mask, int vocabulary_size) const;
  Token choose(std::span<const float> logits, int position, float* weights) const;

  Sampling sampling_;
  std::unordered_map<Token, History> history_;  // Empty without penalties.
};

}  // namespace headrace::cpu
