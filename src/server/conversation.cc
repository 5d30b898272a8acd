#include "server/conversation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <initializer_list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>

#include "server/kimi_k3_prompt.h"
#include "server/limits.h"
#include "server/messages.h"
#include "text/python_json.h"
#include "text/typescript_tools.h"

namespace headrace {
namespace {

constexpr size_t kMaxMessageMembers = 64;

// Templates differ in what they can take, and only their text tells.
struct TemplateTraits {
  bool is_kimi;
  bool reads_parts;  // It would put nothing between them.
  bool reads_argument_text;
  bool knows_developer;
  bool needs_system_first;
  bool shows_typescript;
  bool can_think;
  bool reads_effort;
  bool can_keep_reasoning;
};

TemplateTraits traits_of(const ServedModel& model) {
  const ChatTemplate& chat_template = *model.chat_template;
  const std::optional<std::string>& source = chat_template.source();
  const auto spells = [&](std::initializer_list<std::string_view> spellings) {
    return source && std::ranges::any_of(spellings, [&](auto text) { return source->find(text) != std::string::npos; });
  };
  return {.is_kimi = chat_template.family() == ChatFamily::kKimiK2,
          .reads_parts = spells({".text", "['text']", "[\"text\"]"}),
          .reads_argument_text = spells({"arguments is string", "arguments'] is string"}),
          .knows_developer = spells({"'developer'", "\"developer\""}),
          .needs_system_first = spells({"must be at the beginning"}),
          .shows_typescript = spells({"tools_ts_str"}),
          .can_think = model.formats.reasoning != ReasoningFormat::kNone || spells({"think", "reasoning"}),
          .reads_effort = spells({"reasoning_effort", "thinking_effort"}),
          .can_keep_reasoning = spells({"preserve_thinking"})};
}

// Agents send an effort to whatever model they are given, so one that has no levels cannot refuse it.
void check_thinking(const Thinking& thinking, const TemplateTraits& traits) {
  if (thinking.turned_on_by && !traits.can_think)
    thinking.turned_on_by.refuse("turns thinking on, and this model cannot think");
  if (thinking.keeps_history && !traits.can_keep_reasoning) {
    thinking.keeps_history.refuse(
        "cannot take effect, because this model's chat template does not read preserve_thinking");
  }
  static std::once_flag warned;
  if (thinking.effort.value_or("none") != "none" && !traits.reads_effort) {
    std::call_once(warned,
                   [] { spdlog::warn("A request gave a reasoning effort, and this model has no levels of effort"); });
  }
}

// Kimi K2 finds a function's name only in the id, and is misled by ids of any other form.
std::string kimi_call_id(const PastCall& call) { return fmt::format("functions.{}:{}", call.name, call.number); }

Json template_arguments(const Field& arguments, const TemplateTraits& traits) {
  if (!arguments) return Json::object();
  if (!arguments.is_text() || traits.reads_argument_text) return *arguments.json();
  return std::move(*parse_json_object(*arguments.text(), arguments.path()));
}

Json template_call(const PastCall& call, const TemplateTraits& traits) {
  Json seen = *call.source.json();
  seen["function"]["arguments"] = template_arguments(call.arguments, traits);
  if (traits.is_kimi) seen["id"] = kimi_call_id(call);
  return seen;
}

// fmt::join would copy a byte at a time.
std::string joined(const auto& parts, std::string_view separator) {
  std::string text;
  for (const auto& part : parts) text.append(&part == &parts.front() ? "" : separator).append(part);
  return text;
}

Json template_message(const Message& message, const TemplateTraits& traits) {
  if (message.tools) message.tools.refuse("is only for Kimi K3; list the tools in the request's own `tools`");
  Json seen{{"role", message.role == "developer" && !traits.knows_developer ? "system" : message.role},
            {"content", joined(message.parts, traits.reads_parts ? "" : "\n")}};
  if (!message.reasoning.empty()) seen["reasoning_content"] = message.reasoning;
  for (const PastCall& call : message.calls) seen["tool_calls"].push_back(template_call(call, traits));
  if (traits.is_kimi && message.answers != nullptr) seen["tool_call_id"] = kimi_call_id(*message.answers);
  for (const auto& [key, member] : message.source.members(kMaxMessageMembers)) {
    if (member && key != "tool_calls" && !seen.contains(key)) seen[key] = *member.json();
  }
  return seen;
}

Json template_variables(const Field& body, const ServedModel& model, const Conversation& conversation,
                        const TemplateTraits& traits) {
  const Json* given = body["chat_template_kwargs"].object();
  Json variables = given != nullptr ? *given : Json::object();
  for (const auto& [name, value] : Field(model.chat_defaults.get(), "")["chat_template_kwargs"].members(kMaxMessages)) {
    if (value && !variables.contains(name)) variables[name] = *value.json();
  }
  const Thinking& thinking = conversation.thinking;
  if (thinking.enabled) {
    for (const char* name : {"thinking", "enable_thinking"}) variables[name] = *thinking.enabled;
  }
  if (thinking.effort) variables["reasoning_effort"] = *thinking.effort;
  if (thinking.keeps_history) variables["preserve_thinking"] = true;
  if (const Field documents = body["documents"]; !documents.items(kMaxMessages).empty()) {
    variables["documents"] = *documents.json();
  }
  if (conversation.tools && traits.shows_typescript) {
    if (auto text = typescript_tools(*conversation.tools.json())) variables["tools_ts_str"] = std::move(*text);
  }
  return variables;
}

std::vector<Token> template_prompt(const Conversation& conversation, const Field& body, const ServedModel& model,
                                   size_t most_tokens, PassageMemory memory) {
  const TemplateTraits traits = traits_of(model);
  check_thinking(conversation.thinking, traits);
  Json messages = Json::array();
  for (const Message& message : conversation.messages) messages.push_back(template_message(message, traits));
  const Json* tools = conversation.tools.json();
  const Json sorted_tools = tools != nullptr && traits.is_kimi ? with_sorted_keys(*tools) : Json();
  const Json variables = template_variables(body, model, conversation, traits);
  const ChatInput input{.messages = messages,
                        .tools = sorted_tools.is_null() ? tools : &sorted_tools,
                        .kwargs = &variables,
                        .add_generation_prompt = conversation.adds_generation_prompt,
                        .continue_final_message = conversation.continues_final_message,
                        .add_special_tokens = AddSpecialTokens{body["add_special_tokens"].flag(false)},
                        .most_tokens = most_tokens,
                        .memory = memory};
  return model.chat_template->render(input).tokens;
}

}  // namespace

std::vector<Token> encode_conversation(const Field& body, const ServedModel& model, TextLength length) {
  return model.encode_with(body["messages"], length, [&](size_t most_tokens) {
    if (const Field own = body["chat_template"]) own.refuse("cannot be set by a request; serve with --chat-template");
    const Conversation conversation(body, model.chat_defaults.get());
    const PassageMemory memory{model.passages.get(), read_cache_salt(body)};
    return model.chat_template->family() == ChatFamily::kKimiK3
               ? kimi_k3_prompt(conversation, body, *model.tokenizer, most_tokens, memory)
               : template_prompt(conversation, body, model, most_tokens, memory);
  });
}

bool takes_late_system_messages(const ServedModel& model) { return !traits_of(model).needs_system_first; }

}  // namespace headrace
