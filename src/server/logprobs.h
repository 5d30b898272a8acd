// The forms in which a reply shows scored tokens. All of them read the engine's one record of each token.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "backend/sampling.h"
#include "server/json_writer.h"
#include "server/request.h"
#include "text/tokenizer.h"

namespace headrace {

// Each method writes one value.
class LogprobWriter {
 public:
  // The request must outlive it. Without a tokenizer, tokens are spelled as ids.
  LogprobWriter(const Request& request, const Tokenizer* tokenizer) : request_(request), tokenizer_(tokenizer) {}

  // A completion's parallel lists. An echoed prompt starts with a token that has no score. `offset` counts the
  // characters of the choice's tokens so far.
  void write_lists(JsonWriter& json, std::optional<Token> unscored, std::span<const ScoredToken> prompt,
                   std::span<const ScoredToken> drawn, size_t& offset) const;

  // A chat choice's `{"content": [...]}`.
  void write_content(JsonWriter& json, std::span<const ScoredToken> drawn) const;

  // `prompt_logprobs`: null for the first token, then for each later one a map from ids to scores and ranks.
  void write_prompt(JsonWriter& json, std::span<const ScoredToken> prompt) const;

 private:
  std::string spell(Token token) const;
  void write_alternatives(JsonWriter& json, const ScoredToken& scored) const;
  void write_content_members(JsonWriter& json, TokenLogprob entry) const;

  const Request& request_;
  const Tokenizer* tokenizer_;
};

}  // namespace headrace
