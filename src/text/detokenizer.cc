#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace headrace {

StopStrings::StopStrings(std::vector<std::string> strings) : strings_(std::move(strings)) {
  std::erase(strings_, "");
  for (size_t index = 0; index < size(); ++index) {
    // Entry n is the longest proper prefix that also ends the first n bytes.
    std::vector<uint32_t>& borders = borders_.emplace_back(strings_[index].size() + 1);
    for (size_t length = 1; length < strings_[index].size(); ++length) {
      borders[length + 1] = static_cast<uint32_t>(advance(index, borders[length], strings_[index][length]));
    }
  }
}

size_t StopStrings::bytes() const {
  size_t bytes = 0;
  for (const std::string& string : strings_) bytes += string.size() * (1 + sizeof(uint32_t));
  return bytes;
}

size_t StopStrings::advance(size_t index, size_t matched, char next) const {
  const std::string& string = strings_[index];
  while (matched == string.size() || (matched > 0 && string[matched] != next)) matched = borders_[index][matched];
  return string[matched] == next ? matched + 1 : 0;
}

Detokenizer::Detokenizer(const Tokenizer& tokenizer, DetokenizerOptions options)
    : tokenizer_(&tokenizer),
      options_(std::move(options)),
      drop_space_(options_.starts_text && tokenizer.drops_leading_space()),
      matched_(options_.stop ? options_.stop->size() : 0) {}

std::string Detokenizer::push(Token token, bool may_stop) {
  if (stopped_by_ || (options_.skip_special_tokens && tokenizer_->is_special(token))) return {};
  std::string_view bytes = tokenizer_->bytes(token);
  if (!bytes.empty() && std::exchange(drop_space_, false) && bytes.starts_with(' ')) bytes.remove_prefix(1);

  const std::string pending = partial_.append(bytes);
  std::string text;
  partial_ = append_lossy_utf8(pending, text);
  length_ += text.size();
  return release(text, may_stop);
}

std::string Detokenizer::finish() {
  if (stopped_by_) return {};
  if (!std::exchange(partial_, {}).empty()) held_ += kReplacementCharacter;
  return std::exchange(held_, {});
}

std::optional<std::string_view> Detokenizer::stopped_by() const {
  if (!stopped_by_) return std::nullopt;
  return (*options_.stop)[*stopped_by_];
}

std::string Detokenizer::release(std::string_view text, bool may_stop) {
  if (matched_.empty()) return std::string(text);
  const StopStrings& stop = *options_.stop;
  for (const char byte : text) {
    held_ += byte;
    size_t longest = 0;
    for (size_t index = 0; index < stop.size(); ++index) {
      matched_[index] = stop.advance(index, matched_[index], byte);
      if (may_stop && matched_[index] == stop[index].size() && matched_[index] > longest) {
        longest = matched_[index];
        stopped_by_ = index;
      }
    }
    if (stopped_by_) return held_.substr(0, held_.size() - (options_.include_stop_str_in_output ? 0 : longest));
  }
  const size_t settled = held_.size() - (options_.include_stop_str_in_output ? 0 : std::ranges::max(matched_));
  std::string released = held_.substr(0, settled);
  held_.erase(0, settled);
  return released;
}

namespace {

std::string whole_text(Detokenizer detokenizer, std::span<const Token> tokens) {
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token);
  return text + detokenizer.finish();
}

}  // namespace

std::string detokenize(const Tokenizer& tokenizer, std::span<const Token> tokens, bool skip_special_tokens) {
  return whole_text({tokenizer, {.skip_special_tokens = skip_special_tokens, .starts_text = true}}, tokens);
}

std::string token_text(const Tokenizer& tokenizer, Token token) {
  return whole_text({tokenizer, {.skip_special_tokens = false}}, {&token, 1});
}

}  // namespace headrace
