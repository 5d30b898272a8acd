// From the engine's tokens to what a reply says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/engine.h"
#include "server/request.h"
#include "text/detokenizer.h"
#include "text/reply_parser.h"

namespace headrace {

struct Finish {
  bool stopped = false;  // If not, the choice reached its length.
  // The client's stop token or string that ended it, if one did.
  std::variant<std::nullptr_t, Token, std::string> stop_reason;
  bool calls_tools = false;  // It made calls, and left none unfinished.

  const char* name() const {
    if (!stopped) return "length";
    return calls_tools ? "tool_calls" : "stop";
  }
};

// A stretch of one choice. A stream sends one for each step, and a whole reply is all of them joined.
struct ChoiceOutput {
  size_t index = 0;
  bool first = false;
  int cached_tokens = 0;                   // Of its prompt, in every stretch.
  std::vector<ScoredToken> prompt_scores;  // In the first stretch, for every token of the prompt but its first.

  ReplyText text;
  std::vector<Token> tokens;
  std::vector<ScoredToken> scores;  // One for each token, if the request wants logprobs.
  int64_t tokens_so_far = 0;
  int64_t reasoning_tokens = 0;  // Of those, the ones up to the last that added to the reasoning.
  std::optional<Finish> finish;

  void append(ChoiceOutput later);
};

// Follows one sequence. The request and the tokenizer, which may be null, must outlive it.
class Choice {
 public:
  Choice(const Request& request, size_t index, const Tokenizer* tokenizer);

  // Takes progress that has not failed. A stop string ends the choice sooner than the engine knows, and tokens after
  // it are dropped.
  ChoiceOutput advance(Progress progress);

 private:
  std::optional<Finish> take(const ScoredToken& drawn, bool is_stop_token, ChoiceOutput& output);
  void finish_text(ChoiceOutput& output);

  const Request* request_;
  size_t index_;
  std::optional<Detokenizer> detokenizer_;
  std::optional<ReplyParser> parser_;
  bool started_ = false;
  int64_t token_count_ = 0;
  int64_t reasoning_tokens_ = 0;
};

}  // namespace headrace
