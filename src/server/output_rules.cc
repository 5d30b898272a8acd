#include "server/output_rules.h"

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "grammar/grammar_error.h"
#include "grammar/reply_grammar.h"
#include "grammar/type_guesser.h"
#include "server/limits.h"
#include "server/request.h"

namespace headrace {
namespace {

// NOLINTBEGIN(bugprone-throwing-static-initialization): constant tables.
const Json kAnyObject{{"type", "object"}};
const Json kNoParameters{{"properties", Json::object()}};
// NOLINTEND(bugprone-throwing-static-initialization)

const Json& parameters_of(const CallableTool& tool) {
  return tool.parameters ? *tool.parameters.object() : kNoParameters;
}

void blame(const Field& field, const auto& work) {
  try {
    work();
  } catch (const GrammarError& error) {
    field.refuse(error.what());
  }
}

std::vector<std::string_view> read_choices(const Field& list) {
  std::vector<std::string_view> choices;
  for (const Field& choice : list.items(kMaxMessages)) choices.push_back(*choice.required().text());
  if (choices.empty()) list.refuse("must not be empty");
  return choices;
}

void set_content(const ContentRule& rule, ReplyGrammar& grammar) {
  const Field& value = rule.value;
  std::shared_ptr<Json> parsed;
  const auto json = [&]() -> const Json& {
    return value.is_text() ? *(parsed = parse_json_object(*value.text(), value.path())) : *value.object();
  };
  switch (rule.kind) {
    case ContentRule::Kind::kJsonObject:
      return grammar.set_json(kAnyObject, rule.strictness, rule.gap);
    case ContentRule::Kind::kJsonSchema:
      return grammar.set_json(json(), rule.strictness, rule.gap);
    case ContentRule::Kind::kRegex:
      return grammar.set_regex(*value.text());
    case ContentRule::Kind::kChoice:
      return grammar.set_choice(read_choices(value));
    case ContentRule::Kind::kGrammar:
      return grammar.set_grammar(*value.text());
    case ContentRule::Kind::kStructuralTag:
      return grammar.set_structural_tag(json());
  }
}

// A tool that is neither strict nor forced keeps its arguments free.
void add_tools(const ChatRules& chat, ReplyGrammar& grammar, ToolSet& parsed) {
  for (const CallableTool& tool : chat.tools) {
    blame(tool.source, [&] {
      if (!tool.strict && !chat.must_call) return void(grammar.add_tool(tool.name, kAnyObject, Strictness::kPassOver));
      parsed.find(tool.name)->second =
          grammar.add_tool(tool.name, parameters_of(tool), tool.strict ? Strictness::kRefuse : Strictness::kPassOver);
    });
  }
}

ReplyOutline apply_chat_rules(const ChatRules& chat, int max_tokens, const ServedModel& model, Request& request) {
  TypeGuesser guesser;
  for (const CallableTool& tool : chat.tools)
    request.tools[std::string(tool.name)] = guesser.guess(parameters_of(tool));
  request.format = &(chat.tools.empty() ? model.format_without_calls : model.format_with_calls).value();
  request.first_place = request.format->start_after(request.prompts.front().tokens);
  request.include_reasoning = chat.include_reasoning;

  const ReasoningStart reasoning = request.format->reasoning_after(request.prompts.front().tokens);
  const bool budget_binds =
      reasoning != ReasoningStart::kClosed && chat.thinking_budget.value_or(max_tokens) < max_tokens;
  return {.reasoning = reasoning,
          .thinking_budget = budget_binds ? chat.thinking_budget : std::nullopt,
          .may_call = !chat.tools.empty(),
          .must_call = chat.must_call,
          .parallel = chat.parallel};
}

}  // namespace

void apply_output_rules(const OutputRules& rules, int max_tokens, const ServedModel& model, Request& request) {
  const auto& [content, chat] = rules;
  const ReplyOutline outline = chat ? apply_chat_rules(*chat, max_tokens, model, request) : ReplyOutline();
  const bool constrains_calls = outline.may_call && (content || outline.must_call || !outline.parallel ||
                                                     std::ranges::any_of(chat->tools, &CallableTool::strict));
  if (!content && !constrains_calls && !outline.thinking_budget) return;

  const Field& source = content ? content->value : chat->source;
  // Such a grammar may come to allow only the end tokens, which would be held back.
  if (request.min_tokens > 0 && (content || constrains_calls)) {
    Field(nullptr, "min_tokens").refuse("must be 0 when the output's form is constrained");
  }
  ReplyGrammar grammar(model.tokenizer_for(source), model.vocabulary_size, chat ? model.formats : FormatChoice());
  blame(source, [&] {
    if (content) set_content(*content, grammar);
    if (constrains_calls) add_tools(*chat, grammar, request.tools);
    request.grammar = std::move(grammar).finish(outline);
  });
  request.grammar_field = source.path();
}

}  // namespace headrace
