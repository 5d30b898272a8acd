#include "server/messages.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <span>

#include "server/limits.h"
#include "text/unicode.h"

namespace headrace {
namespace {

constexpr size_t kMaxToolNameBytes = 256;  // A prompt may repeat a name for each result.
constexpr std::array<std::string_view, 5> kRoles{"system", "developer", "user", "assistant", "tool"};
constexpr std::array<std::string_view, 7> kEfforts{"none", "minimal", "low", "medium", "high", "xhigh", "max"};
constexpr std::array<std::string_view, 2> kThinkingTypes{"enabled", "disabled"};

std::optional<std::string_view> read_one_of(const Field& field, std::span<const std::string_view> allowed) {
  const std::optional<std::string_view> text = field.text();
  if (text && !std::ranges::contains(allowed, *text)) {
    field.refuse(fmt::format("must be one of {}", fmt::join(allowed, ", ")));
  }
  return text;
}

Field read_tools(const Field& field) {
  std::set<std::string_view> names;
  for (const Field& tool : field.items(kMaxMessages)) {
    if (tool.required()["type"].text() != "function") tool["type"].refuse(R"(must be "function")");
    const Field function = tool["function"].required();
    if (!names.insert(read_tool_name(function["name"])).second) function["name"].refuse("is an earlier tool's name");
    function["description"].text();
    function["parameters"].object();
  }
  return names.empty() ? Field() : field;
}

PastCall read_call(const Field& field) {
  const Field function = field["function"].required();
  const Field arguments = function["arguments"];
  const bool is_blank = arguments.is_text() ? trim_left(*arguments.text()).empty() : arguments.object() == nullptr;
  return {.source = field, .name = read_tool_name(function["name"]), .arguments = is_blank ? Field() : arguments};
}

Message read_message(const Field& field) {
  // Templates write the role beside their control tokens, and many drop a message whose role they do not know.
  Message message{.source = field,
                  .role = *read_one_of(field.required()["role"].required(), kRoles),
                  .name = field["name"].text().value_or(""),
                  .parts = read_content(field["content"]),
                  .tools = read_tools(field["tools"]),
                  .reasoning = field["reasoning_content"].text().value_or("")};
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].text().value_or("");
  if (message.role == "tool") message.name = field["tool"].text().value_or(message.name);
  for (const Field& call : field["tool_calls"].items(kMaxMessages)) message.calls.push_back(read_call(call));

  if (message.tools && message.role != "system") message.tools.refuse("belongs in a system message");
  if (message.role != "assistant" && !message.calls.empty())
    field["tool_calls"].refuse("belongs in an assistant message");
  if (message.role != "assistant" && !message.tools) field["content"].required();
  if (field["partial"].flag(false)) field["partial"].refuse("is not supported");
  return message;
}

// Pairs each result with a call of the last assistant message before it.
class CallLedger {
 public:
  void open(std::span<PastCall> calls) {
    calls_ = calls;
    results_ = 0;
    by_id_.clear();
    for (PastCall& call : calls) {
      call.number = total_++;
      by_id_.emplace(call.source["id"].text().value_or(""), &call);
    }
  }

  void match(Message& result) {
    const Field id_field = result.source["tool_call_id"];
    const std::string_view id = id_field.text().value_or("");
    const size_t place = results_++;
    if (id.empty()) {
      if (place < calls_.size()) result.answers = &calls_[place];
    } else if (const auto found = by_id_.find(id); found != by_id_.end()) {
      result.answers = found->second;
      result.answers_by_id = true;
    }
    if (result.answers != nullptr || !result.name.empty()) return;
    if (calls_.empty()) result.source["role"].refuse("is tool, which must follow an assistant message with tool_calls");
    id_field.refuse("must be the id of a call in the last assistant message");
  }

 private:
  std::span<const PastCall> calls_;
  std::map<std::string_view, const PastCall*> by_id_;
  size_t results_ = 0;
  size_t total_ = 0;
};

std::vector<Message> read_messages(const Field& field) {
  std::vector<Message> messages;
  for (const Field& message : field.required().items(kMaxMessages)) messages.push_back(read_message(message));
  if (messages.empty()) field.refuse("must not be empty");
  CallLedger ledger;
  for (Message& message : messages) {
    if (message.role == "assistant") ledger.open(message.calls);
    if (message.role == "tool") ledger.match(message);
  }
  return messages;
}

}  // namespace

std::string_view read_tool_name(const Field& field) {
  const std::string_view name = *field.required().text();
  if (name.empty() || name.size() > kMaxToolNameBytes) {
    field.refuse(fmt::format("must have from 1 to {} bytes", kMaxToolNameBytes));
  }
  return name;
}

std::string_view read_part(const Field& part) {
  if (part.is_text()) return *part.text();
  const std::string_view type = part.required()["type"].text().value_or("text");
  if (type == "refusal") return *part["refusal"].required().text();
  if (type.contains("image")) {
    part["type"].refuse(fmt::format("is {:.64}, but images are not supported", type));
  }
  if (type != "text" && type != "input_text" && type != "output_text") {
    part["type"].refuse(fmt::format("is {:.64}, and only text is supported", type));
  }
  return *part["text"].required().text();
}

std::vector<std::string_view> read_content(const Field& content) {
  if (content.is_text()) return {*content.text()};
  if (content && !content.json()->is_array()) content.refuse("must be a string or a list of parts");
  std::vector<std::string_view> parts;
  for (const Field& part : content.items(kMaxMessages)) parts.push_back(read_part(part));
  return parts;
}

// Clients have several spellings for these controls. Here each one overrides those before it.
Thinking read_thinking(const Field& body, const Json* defaults) {
  const Field own = body["thinking"];
  const Field variables = body["chat_template_kwargs"];
  for (const auto& [key, member] : own.members(kMaxMessages)) {
    if (member && key != "type" && key != "effort" && key != "keep") member.refuse("is not supported");
  }
  if (own["keep"].text().value_or("all") != "all") own["keep"].refuse(R"(must be "all")");

  Thinking thinking{.keeps_history = own["keep"]};
  for (const Field& field : {body["reasoning_effort"], variables["thinking_effort"], own["effort"]}) {
    if (field) thinking.effort = read_one_of(field, kEfforts);
  }
  if (thinking.effort) thinking.enabled = *thinking.effort != "none";
  const auto set_switch = [&](const Field& field, bool on) {
    thinking.enabled = on;
    thinking.turned_on_by = on ? field : Field();
  };
  for (const Field& field : {variables["enable_thinking"], variables["thinking"]}) {
    if (field) set_switch(field, field.flag(true));
  }
  if (const auto type = read_one_of(own["type"], kThinkingTypes)) set_switch(own["type"], *type == "enabled");
  if (defaults == nullptr) return thinking;

  const Thinking preset = read_thinking(Field(defaults, ""), nullptr);
  if (!thinking.enabled) thinking.enabled = preset.enabled;
  if (!thinking.effort && thinking.enabled == preset.enabled) thinking.effort = preset.effort;
  return thinking;
}

Conversation::Conversation(const Field& body, const Json* defaults)
    : messages(read_messages(body["messages"])),
      tools(read_tools(body["tools"])),
      thinking(read_thinking(body, defaults)),
      continues_final_message(body["continue_final_message"].flag(false)),
      adds_generation_prompt(body["add_generation_prompt"].flag(!continues_final_message)) {}

}  // namespace headrace
