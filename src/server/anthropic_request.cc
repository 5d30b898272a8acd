// POST /v1/messages and /v1/messages/count_tokens
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "server/anthropic.h"
#include "server/chat_body.h"
#include "server/json_writer.h"
#include "server/limits.h"
#include "server/messages.h"
#include "server/openai.h"

namespace headrace {
namespace {

constexpr auto kOwnFields = std::to_array<std::string_view>(
    {"messages", "system", "tools", "tool_choice", "thinking", "output_config", "max_tokens", "stop_sequences"});

// Claude Code puts this block first and varies it, which would leave no two prompts a common start.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

std::string_view type_of(const Field& block) {
  return block.is_text() ? "text" : *block.required()["type"].required().text();
}

void add_system(const Field& content, const Field& origin, ChatBody& chat) {
  std::vector<std::string_view> texts = read_content(content);
  std::erase_if(texts, [](std::string_view text) { return text.empty() || text.starts_with(kBillingHeader); });
  chat.add_instructions(texts, origin);
}

void add_result(const Field& block, ChatBody& chat) {
  std::vector<std::string_view> lines;
  for (const Field& part : parts_of(block["content"])) {
    lines.push_back(type_of(part) == "tool_reference" ? *part["tool_name"].required().text() : read_result_part(part));
  }
  const std::string_view label = block["is_error"].flag(false) ? "Error: " : "";
  chat.add_result(block["tool_use_id"], fmt::format("{}{}", label, fmt::join(lines, "\n")), block);
}

void add_user_turn(const Field& message, ChatBody& chat) {
  const std::vector<Field> blocks = parts_of(message["content"]);
  std::vector<std::string_view> texts;
  for (const Field& block : blocks) {
    if (type_of(block) == "tool_result") {
      add_result(block, chat);
    } else {
      texts.push_back(read_part(block));
    }
  }
  if (!texts.empty() || blocks.empty()) chat.add_user_message(texts, message);
}

void add_assistant_turn(const Field& message, ChatBody& chat) {
  for (const Field& block : parts_of(message["content"])) {
    const std::string_view type = type_of(block);
    if (type == "thinking") {
      chat.add_reasoning(*block["thinking"].required().text(), message);
    } else if (type == "tool_use") {
      chat.add_call(block["id"], *block["name"].required().text(), *block["input"].required().object(), block);
    } else if (type != "redacted_thinking") {
      chat.add_assistant_text(read_part(block), message);
    }
  }
}

void add_turn(const Field& message, ChatBody& chat) {
  const std::string_view role = *message.required()["role"].required().text();
  const Field content = message["content"].required();
  if (role == "user") return add_user_turn(message, chat);
  if (role == "assistant") return add_assistant_turn(message, chat);
  if (role == "system") return add_system(content, message, chat);
  message["role"].refuse("must be one of user, assistant, system");
}

void add_tool(const Field& tool, ChatBody& chat) {
  if (const std::string_view type = tool.required()["type"].text().value_or("custom"); type != "custom") {
    tool["type"].refuse(fmt::format("is {:.64}, and only tools with an input_schema are supported", type));
  }
  chat.add_tool({.name = std::string(*tool["name"].required().text()),
                 .description = std::string(tool["description"].text().value_or("")),
                 .parameters = tool["input_schema"].required(),
                 .strict = tool["strict"].flag(false)},
                tool);
}

void set_tool_choice(const Field& choice, ChatBody& chat) {
  if (!choice) return;
  if (const Field single = choice["disable_parallel_tool_use"]; single.flag(false)) {
    chat.set("parallel_tool_calls", false, single);
  }
  const std::string_view type = *choice["type"].required().text();
  if (type == "tool") return chat.force_call(*choice["name"].required().text(), choice["name"]);
  if (type == "any") return chat.set("tool_choice", "required", choice);
  if (type != "auto" && type != "none") choice["type"].refuse("must be one of auto, any, tool, none");
  chat.set("tool_choice", type, choice);
}

// Here thinking is off unless it is asked for. Claude Code asks any model, so one that cannot think does not refuse.
void set_thinking(const Field& thinking, const Field& effort, const ServedModel& model, ChatBody& chat) {
  const std::string_view unstated = effort ? "adaptive" : "disabled";
  const std::string_view type = thinking ? *thinking["type"].required().text() : unstated;
  if (type == "disabled") return chat.set("reasoning_effort", "none", thinking);
  if (type != "enabled" && type != "adaptive") thinking["type"].refuse("must be one of enabled, adaptive, disabled");
  chat.copy("reasoning_effort", effort);
  chat.copy("thinking_token_budget", thinking["budget_tokens"]);
  if (model.formats.reasoning != ReasoningFormat::kNone) chat.set("thinking", {{"type", "enabled"}}, thinking);
}

void set_format(const Field& format, ChatBody& chat) {
  if (!format) return;
  if (format["type"].text() != "json_schema") format["type"].refuse("must be json_schema");
  chat.set_schema(format["schema"], true);
}

ChatBody translate(const Field& body, const ServedModel& model) {
  for (const Field& field : {body["container"], body["mcp_servers"]}) {
    if (field && !field.equals("[]")) field.refuse("is not supported, because this server runs no tools itself");
  }
  ChatBody chat(body, kOwnFields, body["messages"], model);
  add_system(body["system"], body["system"], chat);
  const std::vector<Field> messages = body["messages"].required().items(kMaxMessages);
  if (messages.empty()) body["messages"].refuse("must not be empty");
  for (const Field& message : messages) add_turn(message, chat);
  chat.continue_assistant_text();
  for (const Field& tool : body["tools"].items(kMaxMessages)) add_tool(tool, chat);
  set_tool_choice(body["tool_choice"], chat);

  const Field config = body["output_config"];
  set_thinking(body["thinking"], config["effort"], model, chat);
  set_format(config["format"] ? config["format"] : body["output_format"], chat);
  chat.copy("stop", body["stop_sequences"]);
  return chat;
}

}  // namespace

// Claude Code asks for more tokens than most contexts have left, so max_tokens shrinks as a default would.
Job read_anthropic_message(const Field& body, std::string_view request_id_header, const ServedModel& model) {
  const auto max_tokens = static_cast<int>(*body["max_tokens"].required().integer(1, std::numeric_limits<int>::max()));
  try {
    return make_job(translate(body, model).validate(max_tokens),
                    make_anthropic_writer(read_request_id(body, request_id_header), model.names.front()));
  } catch (const PromptTooLong& error) {
    // Claude Code shortens its conversation when it reads these words.
    throw RequestError(error.field(), fmt::format("prompt is too long: {} tokens > {} maximum", error.least_tokens(),
                                                  model.max_model_len - 1));
  }
}

std::string answer_count_tokens(const Field& body, const ServedModel& model) {
  std::string out;
  JsonWriter(out).begin_object().member("input_tokens", translate(body, model).count_tokens()).end_object();
  return out;
}

}  // namespace headrace
