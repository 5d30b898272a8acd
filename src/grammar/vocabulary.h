// A model's tokens as grammars see them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "text/tokenizer.h"

namespace headrace {

// By id, with the probes at the end. A marker's spelling follows a kTokenMark, so no character of a grammar matches it.
// An end token has none, since XGrammar would let its spelling be the last text that a grammar asks for.
std::vector<std::string> grammar_spellings(const Tokenizer& tokenizer, int vocabulary_size,
                                           std::span<const Token> end_tokens);

// For some measure of a token's length, the tokens that are no longer than any given one.
class LengthMasks {
 public:
  LengthMasks(std::span<const std::string> spellings, const std::function<size_t(std::string_view)>& length_of);

  void forbid_longer(size_t length, std::span<uint32_t> mask) const;

 private:
  std::vector<std::vector<uint32_t>> at_most_;
};

}  // namespace headrace
