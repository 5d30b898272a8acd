// Tokens in, valid UTF-8 out. A whole reply is the joined stream, so the two cannot differ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "text/tokenizer.h"

namespace headrace {

// A request's stop strings, prepared once and shared by all its choices. Empty strings never match.
class StopStrings {
 public:
  explicit StopStrings(std::vector<std::string> strings);

  size_t size() const { return strings_.size(); }
  const std::string& operator[](size_t index) const { return strings_[index]; }

  // The memory that they take.
  size_t bytes() const;

  // Given that the text ended with `matched` bytes of string `index`, how many it ends with after `next`.
  size_t advance(size_t index, size_t matched, char next) const;

 private:
  std::vector<std::string> strings_;
  std::vector<std::vector<uint32_t>> borders_;  // Per string, the Knuth-Morris-Pratt table.
};

struct DetokenizerOptions {
  bool skip_special_tokens = true;
  bool include_stop_str_in_output = false;
  // A completion continues its prompt. A chat reply starts a text, and so loses the space that some tokenizers add.
  bool starts_text = false;
  std::shared_ptr<const StopStrings> stop;  // May be null.
};

// Follows one sequence. Bytes that cannot be part of a character become U+FFFD, as in the reference decoders.
class Detokenizer {
 public:
  // The tokenizer must outlive it.
  Detokenizer(const Tokenizer& tokenizer, DetokenizerOptions options);

  // Returns the text that no later token can alter; it may be empty. An id that has no token gives no text.
  // With `may_stop` false (before `min_tokens`), a stop string that this token completes is ordinary text.
  std::string push(Token token, bool may_stop = true);

  // Returns what was held back. Call it once, when the sequence ends for any reason.
  std::string finish();

  // The bytes of text so far, with those that are held back or that a stop string has cut off.
  size_t length() const { return length_; }

  // The stop string that ended the text: the first to be complete, the longest on a tie. No text follows it.
  std::optional<std::string_view> stopped_by() const;

 private:
  std::string release(std::string_view text, bool may_stop);

  const Tokenizer* tokenizer_;
  DetokenizerOptions options_;
  bool drop_space_;
  size_t length_ = 0;
  std::string partial_;          // The first bytes of an unfinished character.
  std::string held_;             // Text that may yet become a stop string.
  std::vector<size_t> matched_;  // Per stop string, how much of it the text ends with.
  std::optional<size_t> stopped_by_;
};

// The text of a whole sequence, as /detokenize and `echo` show it.
std::string detokenize(const Tokenizer& tokenizer, std::span<const Token> tokens, bool skip_special_tokens);

// One token's text as logprobs show it: special tokens are spelled, and a part of a character is U+FFFD.
std::string token_text(const Tokenizer& tokenizer, Token token);

}  // namespace headrace
