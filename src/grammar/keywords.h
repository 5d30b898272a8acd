// The keywords of several schemas that must all hold, read as if they were one.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"
#include "grammar/patterns.h"
#include "grammar/schema.h"

namespace headrace {

// Schemas that all apply to one value. With none, any value will do.
using Schemas = std::vector<const Json*>;

// Whether it is `true` or `{}`.
bool takes_any_value(const Json& schema);

// Null if the schema lacks it. Many clients write a keyword that they do not use as null, which counts as lacking.
const Json* find_keyword(const Json& schema, std::string_view keyword);

// The schemas are objects, whose `$ref`, `allOf`, `anyOf` and `oneOf` have been followed already. Any function may
// throw a GrammarError.
class Keywords {
 public:
  using ShapeOf = std::function<ShapeId(Schemas)>;

  // `shape_of` gives the shapes of items and members.
  Keywords(const Schemas& schemas, Strictness strictness, SchemaBudget& budget, ShapeOf shape_of)
      : schemas_(schemas), strictness_(strictness), budget_(budget), shape_of_(std::move(shape_of)) {}

  std::vector<Option> options() const;

 private:
  using Types = std::set<std::string_view>;

  std::vector<const Json*> values_of(std::string_view keyword) const;
  bool has(std::string_view keyword) const { return !values_of(keyword).empty(); }
  void cannot_enforce(std::string_view what) const;
  void cannot_enforce_any(std::initializer_list<std::string_view> keywords, std::string_view where = "") const;

  Types stated_types() const;
  Types likely_types() const;
  Count count(std::string_view least, std::string_view most) const;
  NumberRange range() const;

  std::vector<Option> constants() const;
  bool allows(const Json& constant, const Types& types) const;
  std::optional<NumberOption> number(bool whole) const;
  std::optional<StringOption> text() const;
  std::optional<std::string_view> only_text(std::string_view keyword) const;
  bool is_too_costly(size_t characters) const;
  std::optional<std::string> pattern(const Count& characters) const;
  std::optional<std::string> format(const Count& characters) const;
  std::optional<ArrayOption> list() const;
  std::optional<ObjectOption> record() const;
  std::vector<Member> members() const;

  const Schemas& schemas_;
  Strictness strictness_;
  SchemaBudget& budget_;
  ShapeOf shape_of_;
};

}  // namespace headrace
