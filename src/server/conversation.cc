#include "server/conversation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "server/limits.h"

namespace headrace {
namespace {

constexpr size_t kMaxMessageMembers = 64;
constexpr std::array<std::string_view, 5> kRoles{"system", "developer", "user", "assistant", "tool"};

std::string_view read_part(const Field& part) {
  if (part.is_text()) return *part.text();
  const std::string_view type = part.required()["type"].text().value_or("text");
  if (type == "refusal") return *part["refusal"].required().text();
  if (type.find("image") != std::string_view::npos) {
    part["type"].refuse(fmt::format("is {:.64}, but images are not supported", type));
  }
  if (type != "text" && type != "input_text" && type != "output_text") {
    part["type"].refuse(fmt::format("is {:.64}, and only text is supported", type));
  }
  return *part["text"].required().text();
}

std::string read_content(const Field& content) {
  if (!content) return {};
  if (content.is_text()) return std::string(*content.text());
  if (!content.json()->is_array()) content.refuse("must be a string or a list of parts");
  std::vector<std::string_view> parts;
  for (const Field& part : content.items(kMaxMessages)) parts.push_back(read_part(part));
  return fmt::to_string(fmt::join(parts, "\n"));
}

Json read_arguments(const Field& arguments) {
  if (!arguments || arguments.equals(R"("")")) return Json::object();
  if (!arguments.is_text()) return *arguments.object();
  return std::move(*parse_json_object(*arguments.text(), arguments.path()));
}

Json read_tool_calls(const Field& field) {
  Json calls = Json::array();
  for (const Field& call : field.items(kMaxMessages)) {
    Json arguments = read_arguments(call["function"].required()["arguments"]);
    calls.emplace_back(*call.json())["function"]["arguments"] = std::move(arguments);
  }
  return calls;
}

Json read_message(const Field& field) {
  const Field role = field.required()["role"].required();
  // Templates write the role beside their control tokens, and many drop a message whose role they do not know.
  if (std::ranges::count(kRoles, *role.text()) == 0)
    role.refuse(fmt::format("must be one of {}", fmt::join(kRoles, ", ")));
  if (*role.text() != "assistant") field["content"].required();

  Json message{{"role", *role.text()}, {"content", read_content(field["content"])}};
  for (const auto& [key, member] : field.members(kMaxMessageMembers)) {
    if (!member || message.contains(key)) continue;
    if (key != "tool_calls") {
      message[key] = *member.json();
    } else if (Json calls = read_tool_calls(member); !calls.empty()) {
      message[key] = std::move(calls);
    }
  }
  return message;
}

Json read_messages(const Field& field) {
  Json messages = Json::array();
  for (const Field& message : field.required().items(kMaxMessages)) messages.push_back(read_message(message));
  if (messages.empty()) field.refuse("must not be empty");
  return messages;
}

const Json* read_tools(const Field& field) {
  for (const Field& tool : field.items(kMaxMessages)) tool.required().object();
  return field.front() ? field.json() : nullptr;
}

Json read_template_variables(const Field& body) {
  const Json* given = body["chat_template_kwargs"].object();
  Json variables = given != nullptr ? *given : Json::object();
  if (const auto effort = body["reasoning_effort"].text()) variables["reasoning_effort"] = *effort;
  if (const Field documents = body["documents"]; !documents.items(kMaxMessages).empty()) {
    variables["documents"] = *documents.json();
  }
  return variables;
}

ChatPrompt render(const Field& body, const ChatTemplate& chat_template, size_t most_tokens) {
  if (const Field own = body["chat_template"]) own.refuse("cannot be set by a request; serve with --chat-template");
  const Json messages = read_messages(body["messages"]);
  const Json variables = read_template_variables(body);
  const bool continues = body["continue_final_message"].flag(false);
  return chat_template.render({.messages = messages,
                               .tools = read_tools(body["tools"]),
                               .kwargs = &variables,
                               .add_generation_prompt = body["add_generation_prompt"].flag(!continues),
                               .continue_final_message = continues,
                               .add_special_tokens = AddSpecialTokens{body["add_special_tokens"].flag(false)},
                               .most_tokens = most_tokens});
}

}  // namespace

std::vector<Token> encode_conversation(const Field& body, const ServedModel& model, TextLength length) {
  return model.encode_with(body["messages"], length,
                           [&](size_t most_tokens) { return render(body, *model.chat_template, most_tokens).tokens; });
}

}  // namespace headrace
