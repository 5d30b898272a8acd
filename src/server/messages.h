// A request's conversation, checked and in the same terms for every model. It points into the request's JSON.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "server/field.h"

namespace headrace {

std::string_view read_tool_name(const Field& field);

// The texts of a message's content, and of one of its parts. They refuse what is not text.
std::vector<std::string_view> read_content(const Field& content);
std::string_view read_part(const Field& part);

// A call that the assistant made earlier.
struct PastCall {
  Field source;
  std::string_view name;
  Field arguments;    // Text, which need not be JSON; an object; or absent, which stands for blank text too.
  size_t number = 0;  // How many calls come before it in the conversation.
};

struct Message {
  Field source;
  std::string_view role;
  std::string_view name;
  std::vector<std::string_view> parts;  // Of its content.
  Field tools;                          // Those that a system message adds, if there are any.
  std::string_view reasoning;
  std::vector<PastCall> calls;

  // The call that a tool's result answers. Only a result that names its tool can be without one.
  const PastCall* answers = nullptr;
  bool answers_by_id = false;  // Else by its place among the results.
};

// What a request leaves unsaid is the model's default.
struct Thinking {
  std::optional<bool> enabled;
  std::optional<std::string_view> effort;  // none, minimal, low, medium, high, xhigh or max.
  Field turned_on_by;                      // A switch, as against an effort, which is only a preference.
  Field keeps_history;
};

// `defaults` is another body, or null.
Thinking read_thinking(const Field& body, const Json* defaults);

// Not to be copied, since results point to calls.
struct Conversation {
  // Refuses a body whose `messages`, `tools` or thinking controls are invalid.
  Conversation(const Field& body, const Json* defaults);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  std::vector<Message> messages;
  Field tools;  // Absent if the list is empty.
  Thinking thinking;
  bool continues_final_message;
  bool adds_generation_prompt;
};

}  // namespace headrace
