#include "grammar/string_meter.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "text/reply_builder.h"

namespace headrace {
namespace {

enum class Effect : uint8_t { kNone, kAddsCharacter, kEndsString };

Effect effect_of(char byte, StringEnd end, bool& escaping) {
  if (std::exchange(escaping, false)) return Effect::kNone;
  if (byte == kTokenMark || (byte == '"' && end == StringEnd::kQuote) || (byte == '<' && end == StringEnd::kAngle)) {
    return Effect::kEndsString;
  }
  escaping = byte == '\\' && end == StringEnd::kQuote;
  return (byte & 0xC0) == 0x80 ? Effect::kNone : Effect::kAddsCharacter;
}

// The characters of each stretch of a token, between the bytes that end a string.
std::vector<size_t> stretches_of(std::string_view spelling, StringEnd end) {
  std::vector<size_t> stretches{0};
  bool escaping = false;
  for (const char byte : spelling.starts_with(kTokenMark) ? "" : spelling) {
    const Effect effect = effect_of(byte, end, escaping);
    if (effect == Effect::kEndsString) stretches.push_back(0);
    if (effect == Effect::kAddsCharacter) ++stretches.back();
  }
  return stretches;
}

size_t longest_after_quote(std::string_view spelling) {
  std::vector<size_t> stretches = stretches_of(spelling, StringEnd::kQuote);
  stretches.front() = 0;
  return std::ranges::max(stretches);
}

void tighten(std::optional<StringLimit>& limit, const StringLimit& other) {
  if (!limit || other.characters < limit->characters) limit = other;
}

}  // namespace

TokenLengths::TokenLengths(std::span<const std::string> spellings)
    : after_quote(spellings, longest_after_quote), bytes(spellings, &std::string_view::size) {
  for (const StringEnd end : {StringEnd::kQuote, StringEnd::kAngle, StringEnd::kMarker}) {
    before_end.emplace_back(spellings,
                            [end](std::string_view spelling) { return stretches_of(spelling, end).front(); });
  }
}

StringMeter::StringMeter(const TokenLengths& lengths, std::span<const StringLimit> limits)
    : lengths_(&lengths), limits_(limits) {
  for (const StringLimit& limit : limits) {
    if (limit.end == StringEnd::kQuote) tighten(tightest_quoted_, limit);
  }
}

// Where the grammar leaves open which of several strings this is, the shortest counts.
void StringMeter::read_probes(std::span<const uint32_t> probes) {
  if (escaping_ || missing_bytes_ > 0) {  // A grammar has no probes in the middle of a character.
    if (has_just_quoted_) limit_ = tightest_quoted_;
    return;
  }
  const bool was_counting = std::exchange(limit_, std::nullopt).has_value();
  const auto is_allowed = [&](size_t probe) { return (probes[probe / 32] >> probe % 32 & 1) != 0; };
  if (is_allowed(kProbes - 1)) return;
  for (size_t probe = 0; probe < limits_.size(); ++probe) {
    if (is_allowed(probe)) tighten(limit_, limits_[probe]);
  }
  if (limit_ && limit_->end != StringEnd::kQuote && !was_counting) characters_ = 0;
  if (limit_ && characters_ > limit_->characters) throw std::runtime_error("a string has passed its maxLength");
}

void StringMeter::forbid_too_long(std::span<uint32_t> mask) const {
  if (tightest_quoted_) lengths_->after_quote.forbid_longer(tightest_quoted_->characters, mask);
  if (!limit_) return;
  const size_t room = limit_->characters - std::min(characters_, limit_->characters);
  if (escaping_) {
    lengths_->bytes.forbid_longer(room + 1, mask);
  } else {
    lengths_->before_end[static_cast<size_t>(limit_->end)].forbid_longer(room, mask);
  }
}

void StringMeter::advance(std::string_view spelling) {
  has_just_quoted_ = false;
  for (const char byte : spelling.starts_with(kTokenMark) ? spelling.substr(0, 1) : spelling) {
    const Effect effect = effect_of(byte, limit_ ? limit_->end : StringEnd::kQuote, escaping_);
    if (effect == Effect::kAddsCharacter) ++characters_;
    if (effect == Effect::kEndsString) {
      characters_ = 0;
      limit_.reset();
      has_just_quoted_ = byte == '"';
    }
    const int leading_ones = byte == kTokenMark ? 0 : std::countl_one(static_cast<unsigned char>(byte));
    missing_bytes_ = std::max(leading_ones == 1 ? missing_bytes_ - 1 : leading_ones - 1, 0);
  }
}

}  // namespace headrace
