// From a schema's shapes to the rules for their values.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "grammar/ebnf.h"
#include "grammar/schema.h"

namespace headrace {

struct ValueStyle {
  std::optional<Expression>
      gap;                 // After a comma or a colon, in place of a space or none. There is no other white space.
  bool is_python = false;  // True, False and None.
  // Members come in one order. With this one, a model that starts with what matters has passed none of the rest.
  bool required_first = false;
};

// How a format writes the characters of a string.
struct StringForm {
  StringEnd end_kind;
  Expression end;
  std::string forbidden;        // As characters of their own.
  std::string forbidden_first;  // Besides those.
  std::string forbidden_last;   // Of those that `minLength` asks for.
  Expression free_rest;         // If there is one, it takes the place of characters that need no counting, and the end.
};

// How a format writes the members of an object.
struct MemberForm {
  bool has_commas = false;
  Expression end;
  std::function<Expression(const Member& member)> declared;
  std::optional<Expression> other;
};

// The shapes and the rules must outlive it.
class ValueWriter {
 public:
  ValueWriter(const std::vector<ValueShape>& shapes, ValueStyle style, Ebnf& ebnf)
      : shapes_(shapes), style_(std::move(style)), ebnf_(ebnf) {}

  // As JSON, or as Python.
  Expression value(ShapeId shape);
  Expression value(const Option& option);

  // From after a string's opening, and with its end.
  Expression characters(const StringOption& text, const StringForm& form);

  // From after an object's opening, and with its end.
  Expression members(const ObjectOption& record, const MemberForm& form);

  // A key in plain characters that the record does not declare.
  Expression other_key(const ObjectOption& record);

 private:
  Expression after(char punctuation, const Expression& next);
  Expression constant(const Json& value);
  Expression list(const ArrayOption& list);
  Expression object(const ObjectOption& record);
  Expression key_besides(const std::vector<std::string_view>& endings, size_t depth);

  const std::vector<ValueShape>& shapes_;
  ValueStyle style_;
  Ebnf& ebnf_;
  std::map<ShapeId, Expression> names_;
  std::vector<ShapeId> undefined_;
  bool is_defining_ = false;
};

}  // namespace headrace
