// Enforces `maxLength` beside the grammar. Within one, it would cost seconds to compile and milliseconds for each mask.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/source.h"
#include "grammar/vocabulary.h"

namespace headrace {

// What each token adds to a string. One vocabulary needs it once.
struct TokenLengths {
  explicit TokenLengths(std::span<const std::string> spellings);

  std::vector<LengthMasks> before_end;  // The characters of the string that is open, by StringEnd.
  LengthMasks after_quote;              // Those of the longest string that the token itself may open.
  LengthMasks bytes;
};

// Counts the characters of the string that one output is in. It is cheap to copy.
class StringMeter {
 public:
  // Both must outlive it.
  StringMeter(const TokenLengths& lengths, std::span<const StringLimit> limits);

  // Before each token. `probes` is the end of the grammar's mask.
  void read_probes(std::span<const uint32_t> probes);

  void forbid_too_long(std::span<uint32_t> mask) const;
  void advance(std::string_view spelling);

 private:
  const TokenLengths* lengths_;
  std::span<const StringLimit> limits_;
  std::optional<StringLimit> tightest_quoted_;
  std::optional<StringLimit> limit_;
  size_t characters_ = 0;
  bool escaping_ = false;
  bool has_just_quoted_ = false;
  int missing_bytes_ = 0;  // Of the last character.
};

}  // namespace headrace
