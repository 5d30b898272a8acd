// A grammar as text, ready to be compiled.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/constraint.h"
#include "core/ids.h"

namespace headrace {

// What becomes of a schema's keyword that cannot be enforced.
enum class Strictness : bool { kPassOver, kRefuse };

enum class Notation : uint8_t { kEbnf, kLark, kRegex, kStructuralTag };

struct GrammarPart {
  std::string text;
  Notation notation = Notation::kEbnf;
};

enum class StringEnd : uint8_t {
  kQuote,   // A string of JSON, in which a backslash escapes the next byte.
  kAngle,   // A bare value, up to a `<`.
  kMarker,  // A bare value, up to a marker's token.
};

// A `maxLength`, which a StringMeter enforces.
struct StringLimit {
  size_t characters;
  StringEnd end;

  bool operator==(const StringLimit&) const = default;
};

// A grammar tells the meter that it is within a string of limit number n by allowing the token `first_probe() + n`.
// These tokens lie beyond the model's, so none is ever drawn.
inline constexpr int kProbes = 256;
constexpr Token first_probe(int vocabulary_size) { return mask_words(vocabulary_size) * 32; }

// The output is the opening, then each part of one of the alternatives, then an end token.
struct GrammarSource {
  GrammarPart opening;
  std::vector<std::vector<GrammarPart>> alternatives;
  std::vector<StringLimit> limits;
  bool has_foreign_rules = false;  // The client wrote some, so one mask could take any time.
};

}  // namespace headrace
