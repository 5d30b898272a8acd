// Puts together the grammar of a whole reply: its reasoning, and then its content or its calls.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "grammar/ebnf.h"
#include "grammar/schema.h"
#include "grammar/source.h"
#include "text/reply_format.h"

namespace headrace {

struct ReplyOutline {
  ReasoningStart reasoning = ReasoningStart::kClosed;
  std::optional<int> thinking_budget;
  bool may_call = false;  // Without added tools, the calls are left free.
  bool must_call = false;
  bool parallel = true;
};

// Set the content first, if it is not free, and then add any tools. Any function may throw a GrammarError.
class ReplyGrammar {
 public:
  // `formats` is empty for a reply that is not parsed. The tokenizer must outlive it.
  ReplyGrammar(const Tokenizer& tokenizer, int vocabulary_size, FormatChoice formats)
      : ebnf_(tokenizer, vocabulary_size), formats_(formats) {}

  // `gap` is a pattern for the white space after a comma or a colon. Without one, there is a space or none.
  void set_json(const Json& schema, Strictness strictness, std::optional<std::string_view> gap);
  void set_choice(std::span<const std::string_view> choices);
  void set_regex(std::string_view pattern);
  void set_grammar(std::string_view ebnf_or_lark);
  void set_structural_tag(const Json& tag);

  // Returns how the parser is to read the tool's bare values.
  ToolParameters add_tool(std::string_view name, const Json& parameters, Strictness strictness);

  GrammarSource finish(const ReplyOutline& outline) &&;

 private:
  GrammarPart json_part(const Json& schema, Strictness strictness, std::optional<std::string_view> gap);
  void set_foreign(GrammarPart part);
  void replace_schemas(Json& format);
  Expression reasoning(const ReplyOutline& outline);
  Expression free_content(const ReplyOutline& outline);

  Ebnf ebnf_;
  FormatChoice formats_;
  SchemaBudget budget_;
  std::optional<GrammarPart> content_;
  bool content_is_foreign_ = false;
  std::vector<Expression> calls_;
};

}  // namespace headrace
