#include "server/tool_choice.h"

#include <algorithm>
#include <limits>
#include <string>
#include <string_view>

#include "server/limits.h"
#include "server/messages.h"

namespace headrace {
namespace {

void add_tools(const Field& list, std::vector<CallableTool>& tools) {
  for (const Field& tool : list.items(kMaxMessages)) {
    const Field function = tool.required()["function"].required();
    tools.push_back({.source = function,
                     .name = *function["name"].required().text(),
                     .parameters = function["parameters"],
                     .strict = function["strict"].flag(false)});
  }
}

void apply_choice(const Field& choice, ChatRules& rules) {
  if (!choice || choice.equals(R"("auto")")) return;
  if (choice.equals(R"("none")")) return rules.tools.clear();
  const bool is_named = !choice.is_text() && choice["type"].equals(R"("function")");
  if (!is_named && !choice.equals(R"("required")"))
    choice.refuse(R"(must be "auto", "none", "required" or a function)");
  if (rules.tools.empty()) choice.refuse("needs tools to choose from");
  rules.must_call = true;
  if (!is_named) return;

  const Field name = choice["function"].required()["name"].required();
  std::erase_if(rules.tools, [&](const CallableTool& tool) { return tool.name != name.text(); });
  if (rules.tools.empty()) name.refuse("must be the name of one of the tools");
  rules.parallel = false;
}

// Where the template has no switch for it, thinking is turned off by closing the reasoning at once.
std::optional<int> read_thinking_budget(const Field& body, const ServedModel& model) {
  const auto budget = body["thinking_token_budget"].integer(-1, std::numeric_limits<int>::max());
  if (read_thinking(body, model.chat_defaults.get()).enabled == false) return 0;
  return budget >= 0 ? std::optional<int>(budget) : std::nullopt;
}

}  // namespace

ChatRules read_chat_rules(const Field& body, const ServedModel& model) {
  ChatRules rules{.parallel = body["parallel_tool_calls"].flag(true),
                  .thinking_budget = read_thinking_budget(body, model),
                  .include_reasoning = body["include_reasoning"].flag(true)};
  add_tools(body["tools"], rules.tools);
  if (model.chat_template->family() == ChatFamily::kKimiK3) {
    for (const Field& message : body["messages"].items(kMaxMessages)) add_tools(message["tools"], rules.tools);
  }
  const Field choice = body["tool_choice"];
  apply_choice(choice, rules);
  rules.source = body[rules.tools.empty() ? "thinking_token_budget" : "tools"];

  if (!rules.tools.empty() && !model.format_with_calls) {
    constexpr std::string_view kCause =
        ", because this model's form of calls is unknown; serve with --tool-call-parser";
    if (choice) choice.refuse(std::string(R"(must be "none")").append(kCause));
    body["tools"].refuse(std::string(R"(needs tool_choice to be "none")").append(kCause));
  }
  return rules;
}

}  // namespace headrace
