#include "grammar/reply_grammar.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "grammar/call_writer.h"
#include "grammar/grammar_error.h"
#include "grammar/value_writer.h"
#include "text/python_json.h"

namespace headrace {
namespace {

// The older form lists `structures` and their `triggers`.
Json format_of_structural_tag(const Json& tag) {
  if (tag.contains("format")) return tag["format"];
  if (!tag.contains("structures") || !tag.contains("triggers")) {
    throw GrammarError("must have a `format`, or `structures` and `triggers`");
  }
  Json format{{"type", "triggered_tags"}, {"triggers", tag["triggers"]}, {"tags", Json::array()}};
  for (Json structure : tag["structures"]) {
    if (!structure.contains("schema")) throw GrammarError("must have a `schema` in each of its `structures`");
    Json schema = std::move(structure["schema"]);
    structure.erase("schema");
    structure["type"] = "tag";
    structure["content"] = {{"type", "json_schema"}, {"json_schema", std::move(schema)}};
    format["tags"].push_back(std::move(structure));
  }
  return format;
}

// JSON has only four of the characters that `\s` stands for.
std::string with_json_spaces(std::string_view pattern) {
  std::string narrowed;
  for (bool in_class = false; !pattern.empty();) {
    const std::string_view atom = pattern.substr(0, pattern.starts_with('\\') ? 2 : 1);
    pattern.remove_prefix(atom.size());
    in_class = atom == "[" || (in_class && atom != "]");
    narrowed += atom != R"(\s)" ? atom : in_class ? R"( \t\n\r)" : R"([ \t\n\r])";
  }
  return narrowed;
}

}  // namespace

void ReplyGrammar::set_json(const Json& schema, Strictness strictness, std::optional<std::string_view> gap) {
  content_ = json_part(schema, strictness, gap);
}

GrammarPart ReplyGrammar::json_part(const Json& schema, Strictness strictness, std::optional<std::string_view> gap) {
  const std::vector<ValueShape> shapes = read_schema(schema, strictness, budget_);
  ValueStyle style;
  if (gap) style.gap = gap->empty() ? kNothing : ebnf_.foreign_regex(with_json_spaces(*gap), /*within_string=*/false);
  return ebnf_.take(ValueWriter(shapes, style, ebnf_).value(ShapeId{0}));
}

void ReplyGrammar::set_choice(std::span<const std::string_view> choices) {
  std::vector<Expression> literals;
  for (const std::string_view choice : choices) literals.push_back(literal(choice));
  content_ = ebnf_.take(either(literals));
}

void ReplyGrammar::set_regex(std::string_view pattern) { set_foreign({std::string(pattern), Notation::kRegex}); }

void ReplyGrammar::set_grammar(std::string_view ebnf_or_lark) {
  const bool is_ebnf = ebnf_or_lark.contains("::=");
  set_foreign({std::string(ebnf_or_lark), is_ebnf ? Notation::kEbnf : Notation::kLark});
}

void ReplyGrammar::set_structural_tag(const Json& tag) {
  Json format = format_of_structural_tag(tag);
  replace_schemas(format);
  set_foreign({Json{{"type", "structural_tag"}, {"format", std::move(format)}}.dump(), Notation::kStructuralTag});
}

void ReplyGrammar::set_foreign(GrammarPart part) {
  if (part.text.size() > kMaxGrammarBytes) throw GrammarError(fmt::format("is over {} MiB", kMaxGrammarBytes >> 20));
  content_ = std::move(part);
  content_is_foreign_ = true;
}

// Our own rules take the place of each schema, so that it is enforced as any other is.
void ReplyGrammar::replace_schemas(Json& format) {
  if (!format.is_structured()) return;
  if (!format.contains("json_schema")) {
    for (Json& inner : format) replace_schemas(inner);
    return;
  }
  if (format["type"] != "json_schema" || (format.contains("style") && format["style"] != "json")) {
    throw GrammarError("has a schema in another style than JSON, which cannot be enforced");
  }
  format = {{"type", "grammar"}, {"grammar", json_part(format["json_schema"], Strictness::kRefuse, std::nullopt).text}};
}

ToolParameters ReplyGrammar::add_tool(std::string_view name, const Json& parameters, Strictness strictness) {
  // Kimi's prompts show the parameters in this order.
  const bool is_sorted = formats_.tools == ToolFormat::kKimiK2 || formats_.tools == ToolFormat::kKimiK3;
  const Json sorted = is_sorted ? with_sorted_keys(parameters) : Json();
  const std::vector<ValueShape> shapes = read_schema(is_sorted ? sorted : parameters, strictness, budget_);
  CallRule rule = write_call(*formats_.tools, name, shapes, strictness, ebnf_);
  calls_.push_back(std::move(rule.call));
  return std::move(rule.parameters);
}

GrammarSource ReplyGrammar::finish(const ReplyOutline& outline) && {
  const bool has_channels = formats_.tools == ToolFormat::kKimiK3;
  const Expression ending = has_channels ? ebnf_.markup("<|close|>response<|sep|><|close|>message<|sep|>") : kNothing;
  const Expression calls =
      calls_.empty() ? "" : write_calls(*formats_.tools, ebnf_.rule(either(calls_)), outline.parallel, ebnf_);

  GrammarSource source;
  if (content_ || outline.must_call) {
    if (!calls.empty()) source.alternatives.push_back({ebnf_.take(calls)});
    if (!outline.must_call) source.alternatives.push_back({std::move(*content_), ebnf_.take(ending)});
  } else if (calls.empty()) {
    source.alternatives.push_back({ebnf_.take(free_content(outline))});
  } else {
    source.alternatives.push_back({ebnf_.take(fmt::format("{} ({} | {})", free_content(outline), calls, ending))});
  }
  source.opening = ebnf_.take(reasoning(outline));
  source.limits = ebnf_.limits();
  source.has_foreign_rules = content_is_foreign_ || ebnf_.has_foreign_rules();
  return source;
}

Expression ReplyGrammar::free_content(const ReplyOutline& outline) {
  std::vector<std::string_view> excluded;
  if (outline.reasoning == ReasoningStart::kMayOpen) excluded.emplace_back("<think>");
  return calls_.empty() ? ebnf_.free_text(excluded) : write_content_without_calls(*formats_.tools, excluded, ebnf_);
}

Expression ReplyGrammar::reasoning(const ReplyOutline& outline) {
  if (outline.reasoning == ReasoningStart::kClosed) return kNothing;
  const bool has_channels = formats_.reasoning == ReasoningFormat::kKimiK3;
  // The parser would take the start of a call for the end of the reasoning, so the model has to close that first.
  std::vector<std::string_view> excluded;
  if (outline.may_call || has_channels) excluded = call_openings(*formats_.tools);
  if (!has_channels) excluded.emplace_back("</think>");

  Expression thought = outline.thinking_budget == 0 ? kNothing : ebnf_.free_text(excluded);
  if (outline.thinking_budget > 0) {
    const Expression name = ebnf_.new_name();
    ebnf_.define(fmt::format("{}[max_tokens={}]", name, *outline.thinking_budget), std::exchange(thought, name));
  }
  thought += " " + ebnf_.markup(has_channels ? "<|close|>think<|sep|><|open|>response<|sep|>" : "</think>");
  if (formats_.reasoning == ReasoningFormat::kQwen3) thought += R"( "\n"{0,2})";
  return outline.reasoning == ReasoningStart::kOpen ? thought : maybe(ebnf_.markup("<think>") + " " + thought);
}

}  // namespace headrace
