// A JSON Schema, reduced to the shapes of the values that a model may write for it.
//
// Every value of these shapes is valid. The converse does not hold: members come in one order, for example, and an
// object that declares some has no others unless it gives them a schema. XGrammar has a converter of its own, but that
// one passes over what it cannot enforce.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/json.h"
#include "grammar/source.h"

namespace headrace {

using ShapeId = size_t;

struct Count {
  size_t least = 0;
  std::optional<size_t> most;

  bool holds(size_t count) const { return count >= least && count <= most.value_or(count); }
  bool holds(const Count& range) const { return holds(range.least) && holds(range.most.value_or(SIZE_MAX)); }
};

struct ConstantOption {
  const Json* value;  // Within the schema, or static.
};

struct NumberOption {
  std::string pattern;
  bool is_any = false;
};

struct StringOption {
  Count characters;
  std::optional<std::string> pattern;  // Of the whole string. If there is one, the count does not apply.
};

struct ArrayOption {
  std::vector<ShapeId> first;
  std::optional<ShapeId> rest;
  Count items;
};

struct Member {
  std::string key;
  ShapeId value;
  bool required = false;
};

struct ObjectOption {
  struct Others {
    ShapeId keys;
    ShapeId values;
    Count count;  // At least 0 or 1, since a key may repeat.
  };

  std::vector<Member> members;
  std::optional<Others> others;
};

using Option = std::variant<ConstantOption, NumberOption, StringOption, ArrayOption, ObjectOption>;

struct ValueShape {
  std::vector<Option> options;  // Each has a finite value, and refers only to shapes that have options.
  bool is_any = false;
};

// The work that all of a request's schemas may take, counted in the JSON values that are looked at.
class SchemaBudget {
 public:
  // Throws a GrammarError once too much has been spent.
  void spend(size_t values);
  void spend_on(std::string_view text) { spend(1 + text.size() / kBytesPerValue); }

 private:
  static constexpr size_t kBytesPerValue = 16;

  size_t spent_ = 0;
};

// The place within `root` that a `$ref` names, or null.
const Json* find_reference(const Json& root, std::string_view reference);

// The first shape is the whole value's. Throws a GrammarError if the schema is invalid or no value satisfies it.
std::vector<ValueShape> read_schema(const Json& schema, Strictness strictness, SchemaBudget& budget);

}  // namespace headrace
