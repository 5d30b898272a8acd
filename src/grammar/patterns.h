// Regular expressions, in XGrammar's dialect, for what JSON Schema says of numbers and strings.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "grammar/schema.h"

namespace headrace {

struct NumberRange {
  // A long double holds any 64-bit integer.
  struct Bound {
    long double value;
    bool exclusive = false;
  };

  Bound low{-std::numeric_limits<long double>::infinity()};
  Bound high{std::numeric_limits<long double>::infinity()};

  bool contains(long double number) const;
};

// These give nothing if the range has no such number.
std::optional<NumberOption> numbers_within(const NumberRange& range);
std::optional<NumberOption> integers_within(const NumberRange& range);

// Lists the multiples, of which there may be none. Gives nothing if there are too many.
std::optional<NumberOption> multiples_within(const NumberRange& range, long double step);

struct StringFormat {
  std::string pattern;  // Empty if JSON Schema defines the format and we cannot enforce it.
  Count characters;
};

// Nothing for a name that JSON Schema does not define, which says nothing about a value.
std::optional<StringFormat> string_format(std::string_view name);

}  // namespace headrace
