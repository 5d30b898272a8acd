// Draws and scores tokens as backend/sampling.h lays down.
#pragma once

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

ScoredToken score_token(const LogitRow& row, Token token, int top_logprobs);

// One sequence's settings, and what it has seen.
class Sampler {
 public:
  Sampler() = default;
  Sampler(Sampling sampling, std::span<const Token> prompt, std::span<const Token> output);

  // Draws the token that will stand at `position`.
  ScoredToken draw(const LogitRow& row, int position, std::optional<int> top_logprobs);

  Token last_token() const { return last_token_; }

 private:
  struct History {
    bool in_prompt = false;
    uint32_t times_in_output = 0;
  };

  void adjust(std::span<float> logits, int position) const;
  Token choose(const LogitRow& row, int position) const;

  Sampling sampling_;
  std::unordered_map<Token, History> history_;  // Empty without penalties.
  Token last_token_ = 0;
};

}  // namespace headrace::cpu
