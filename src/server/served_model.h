#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/ids.h"
#include "grammar/compiler.h"
#include "models/load.h"
#include "server/field.h"
#include "server/prefix_caching.h"
#include "text/chat_template.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace headrace {

enum class TextLength : uint8_t { kAny, kMustFitContext };

// A prompt that leaves no room for a reply. Each dialect has its own way to tell an agent so.
class PromptTooLong : public RequestError {
 public:
  PromptTooLong(const RequestError& error, int64_t least_tokens) : RequestError(error), least_tokens_(least_tokens) {}

  // Its length, unless it was not counted to its end.
  int64_t least_tokens() const { return least_tokens_; }

 private:
  int64_t least_tokens_;
};

// What the API knows of the model. Any thread may use it.
struct ServedModel {
  std::vector<std::string> names;  // Replies carry the first.
  std::string root;                // MODEL, as it was typed.
  int vocabulary_size = 0;
  int max_model_len = 0;
  std::vector<Token> end_tokens;
  BoundaryFinder boundaries;
  GenerationDefaults defaults;
  std::shared_ptr<const Json> chat_defaults;  // A request's body with only `chat_template_kwargs`. May be null.
  const Tokenizer* tokenizer = nullptr;       // These three are null under --skip-tokenizer-init.
  const ChatTemplate* chat_template = nullptr;
  std::unique_ptr<GrammarCompiler> grammars;
  std::unique_ptr<PassageCache> passages;  // Null without the prefix cache.
  FormatChoice formats;
  std::optional<ReplyFormat> format_without_calls;  // Of chat replies, if there is a tokenizer.
  std::optional<ReplyFormat> format_with_calls;     // If the model's form of calls is known too.

  uint64_t seed = 0;
  mutable std::atomic<uint64_t> seeds_drawn = 0;

  // For a choice whose request has no seed.
  uint64_t draw_seed() const;

  // Throws a 404 if `name` is given and is not ours.
  void check_name(const Field& name) const;

  // Refuses `user` if there is no tokenizer.
  const Tokenizer& tokenizer_for(const Field& user) const;

  // Returns the tokens that `encoder` makes of `source`, and refuses `source` if it cannot. The encoder is told how
  // many tokens are worth counting.
  std::vector<Token> encode_with(const Field& source, TextLength length,
                                 const std::function<std::vector<Token>(size_t most_tokens)>& encoder) const;

  std::vector<Token> encode(const Field& text, bool add_special_tokens, TextLength length) const;

  // Agents and gateways know an overflow by these words.
  std::string context_limit() const;
};

}  // namespace headrace
