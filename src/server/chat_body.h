// A chat completion's body, put together from a request in another dialect. All dialects thus share one validator and
// one way to a prompt. Each piece remembers where it came from, so that a refusal names the client's own field.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"
#include "server/field.h"
#include "server/request.h"
#include "server/served_model.h"

namespace headrace {

struct FunctionTool {
  std::string name;
  std::string description;
  Field parameters;
  bool strict = false;
};

class ChatBody {
 public:
  // Members of `body` other than `own_fields` are taken over as they are. `conversation` is one of those own fields.
  ChatBody(const Field& body, std::span<const std::string_view> own_fields, const Field& conversation,
           const ServedModel& model);

  void set(const std::string& name, Json value, const Field& origin);
  void copy(const std::string& name, const Field& origin);  // If it is given.
  void set_schema(const Field& schema, bool strict);
  void force_call(std::string_view name, const Field& origin);
  void add_tool(const FunctionTool& tool, const Field& origin);

  // Instructions that come before all else become one system message.
  void add_instructions(std::span<const std::string_view> texts, const Field& origin);
  void add_user_message(std::span<const std::string_view> texts, const Field& origin);
  void add_result(const Field& call_id, std::string_view text, const Field& origin);

  // A run of these makes one assistant message.
  void add_reasoning(std::string_view text, const Field& origin);
  void add_assistant_text(std::string_view text, const Field& origin);
  void add_call(const Field& id, std::string_view name, Json arguments, const Field& origin);

  // If the last message is the assistant's and has text but no calls, the reply goes on from there.
  void continue_assistant_text();

  ValidRequest validate(std::optional<int> default_max_tokens) const;
  int64_t count_tokens() const;

 private:
  Json& add_message(std::string_view role, Json content, const Field& origin);
  Json& assistant_message(const Field& origin);
  std::string last_message_path() const;
  std::string origin_of(const std::string& path) const;
  auto with_origins(const auto& work) const;

  const ServedModel& model_;
  std::shared_ptr<Json> body_;
  std::vector<std::pair<std::string, std::string>> origins_;  // From a path in `body_` to one in the request.
};

// A string counts as one part.
std::vector<Field> parts_of(const Field& content);

// The text of a part of a tool's result. An agent sends a result again with every request, so refusing the image that
// its model asked for would end the session. The model gets a note instead.
std::string_view read_result_part(const Field& part);

// A call's arguments as an object. Text that spells none, as a model may write it, becomes {"INVALID_JSON": text}.
std::string arguments_as_object(std::string_view text);

}  // namespace headrace
