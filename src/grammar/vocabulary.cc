#include "grammar/vocabulary.h"

#include <algorithm>

#include "core/constraint.h"
#include "grammar/source.h"
#include "text/reply_builder.h"

namespace headrace {

std::vector<std::string> grammar_spellings(const Tokenizer& tokenizer, int vocabulary_size,
                                           std::span<const Token> end_tokens) {
  std::vector<std::string> spellings(first_probe(vocabulary_size));
  for (Token token = 0; token < vocabulary_size; ++token) spellings[token] = tokenizer.bytes(token);
  for (const AddedToken& token : tokenizer.added_tokens()) {
    if (token.id < vocabulary_size && (token.is_control() || token.is_tag()))
      spellings[token.id] = kTokenMark + token.text;
  }
  for (const Token token : end_tokens) spellings.at(token).clear();
  spellings.resize(spellings.size() + kProbes, std::string(2, kTokenMark));
  return spellings;
}

LengthMasks::LengthMasks(std::span<const std::string> spellings,
                         const std::function<size_t(std::string_view)>& length_of) {
  const std::vector<uint32_t> none(mask_words(static_cast<int>(spellings.size())));
  for (size_t token = 0; token < spellings.size(); ++token) {
    const size_t length = length_of(spellings[token]);
    if (length >= at_most_.size()) at_most_.resize(length + 1, none);
    at_most_[length][token / 32] |= uint32_t{1} << token % 32;
  }
  for (size_t length = 1; length < at_most_.size(); ++length) {
    std::ranges::transform(at_most_[length], at_most_[length - 1], at_most_[length].begin(), std::bit_or());
  }
}

void LengthMasks::forbid_longer(size_t length, std::span<uint32_t> mask) const {
  if (length + 1 < at_most_.size()) std::ranges::transform(mask, at_most_[length], mask.begin(), std::bit_and());
}

}  // namespace headrace
