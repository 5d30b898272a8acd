#include "server/chat_body.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "server/chat_completions.h"
#include "server/conversation.h"
#include "server/json_writer.h"
#include "server/limits.h"
#include "server/messages.h"
#include "text/unicode.h"

namespace headrace {
namespace {

constexpr size_t kMaxBodyMembers = 256;

// Only a chat completion has a place for what these ask for.
constexpr std::array<std::string_view, 4> kChatOnly{"logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"};

constexpr std::array<std::string_view, 5> kMediaParts{"document", "image", "input_audio", "input_file", "input_image"};

bool is_within(std::string_view path, std::string_view outer) {
  return path.starts_with(outer) &&
         (path.size() == outer.size() || path[outer.size()] == '.' || path[outer.size()] == '[');
}

RequestError renamed(const RequestError& error, const std::string& field) {
  const std::string_view message = error.what();
  if (!message.starts_with(error.field() + ' ')) return {field, std::string(message)};
  return {field, fmt::format("{}{}", field, message.substr(error.field().size()))};
}

bool has_role(const Json& message, std::string_view role) { return message["role"].get<std::string_view>() == role; }

void add_paragraph(Json& text, std::string_view paragraph) {
  auto& joined = text.get_ref<std::string&>();
  if (!joined.empty() && !paragraph.empty()) joined += "\n\n";
  joined += paragraph;
}

}  // namespace

ChatBody::ChatBody(const Field& body, std::span<const std::string_view> own_fields, const Field& conversation,
                   const ServedModel& model)
    : model_(model), body_(std::make_shared<Json>(Json::object())) {
  for (const auto& [key, member] : body.members(kMaxBodyMembers)) {
    if (!member || std::ranges::contains(own_fields, key)) continue;
    const bool asks_for_more =
        key == "n" ? !member.equals("1")
                   : std::ranges::contains(kChatOnly, key) && !member.equals("false") && !member.equals("0");
    if (asks_for_more) member.refuse("is not supported here; /v1/chat/completions has it");
    (*body_)[key] = *member.json();
  }
  model.tokenizer_for(conversation);
  set("messages", Json::array(), conversation);
  (*body_)["tools"] = Json::array();
}

void ChatBody::set(const std::string& name, Json value, const Field& origin) {
  (*body_)[name] = std::move(value);
  origins_.emplace_back(name, origin.path());
}

void ChatBody::copy(const std::string& name, const Field& origin) {
  if (origin) set(name, *origin.json(), origin);
}

void ChatBody::set_schema(const Field& schema, bool strict) {
  const Json wrapper{{"name", "reply"}, {"schema", *schema.required().object()}, {"strict", strict}};
  set("response_format", {{"type", "json_schema"}, {"json_schema", wrapper}}, schema);
}

void ChatBody::force_call(std::string_view name, const Field& origin) {
  set("tool_choice", {{"type", "function"}, {"function", {{"name", name}}}}, origin);
}

// A prompt shows each member of a tool, so those that say nothing are left out.
void ChatBody::add_tool(const FunctionTool& tool, const Field& origin) {
  Json function{{"name", tool.name}};
  if (!tool.description.empty()) function["description"] = tool.description;
  if (tool.parameters) function["parameters"] = *tool.parameters.object();
  if (tool.strict) function["strict"] = true;
  Json& tools = (*body_)["tools"];
  if (tools.size() == kMaxMessages) origin.refuse(fmt::format("is past the limit of {} tools", kMaxMessages));
  origins_.emplace_back(fmt::format("tools[{}]", tools.size()), origin.path());
  origins_.emplace_back(fmt::format("tools[{}].function.name", tools.size()), origin["name"].path());
  tools.push_back({{"type", "function"}, {"function", std::move(function)}});
}

// Moving later instructions to the front would change the start of the prompt, and lose all that is cached of it.
void ChatBody::add_instructions(std::span<const std::string_view> texts, const Field& origin) {
  if (texts.empty()) return;
  Json& messages = (*body_)["messages"];
  if (messages.size() != 1 || !has_role(messages.back(), "system")) {
    add_message(messages.empty() || takes_late_system_messages(model_) ? "system" : "user", "", origin);
  }
  for (const std::string_view text : texts) add_paragraph(messages.back()["content"], text);
}

void ChatBody::add_user_message(std::span<const std::string_view> texts, const Field& origin) {
  Json& parts = add_message("user", Json::array(), origin)["content"];
  for (const std::string_view text : texts) parts.push_back(text);
}

void ChatBody::add_result(const Field& call_id, std::string_view text, const Field& origin) {
  add_message("tool", text, origin)["tool_call_id"] = *call_id.required().text();
  origins_.emplace_back(last_message_path() + ".tool_call_id", call_id.path());
}

void ChatBody::add_reasoning(std::string_view text, const Field& origin) {
  if (text.empty()) return;
  add_paragraph(*assistant_message(origin).emplace("reasoning_content", "").first, text);
}

void ChatBody::add_assistant_text(std::string_view text, const Field& origin) {
  add_paragraph(assistant_message(origin)["content"], text);
}

void ChatBody::add_call(const Field& id, std::string_view name, Json arguments, const Field& origin) {
  Json& calls = assistant_message(origin)["tool_calls"];
  origins_.emplace_back(fmt::format("{}.tool_calls[{}]", last_message_path(), calls.size()), origin.path());
  calls.push_back({{"id", *id.required().text()},
                   {"type", "function"},
                   {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
}

void ChatBody::continue_assistant_text() {
  const Json& messages = (*body_)["messages"];
  if (messages.empty() || !has_role(messages.back(), "assistant") || messages.back().contains("tool_calls")) return;
  if (messages.back()["content"].get<std::string_view>().empty()) return;
  set("continue_final_message", true, Field(nullptr, origin_of(last_message_path())));
}

auto ChatBody::with_origins(const auto& work) const {
  try {
    return work(Field(body_.get(), ""));
  } catch (const PromptTooLong& error) {
    throw PromptTooLong(renamed(error, origin_of(error.field())), error.least_tokens());
  } catch (const RequestError& error) {
    throw renamed(error, origin_of(error.field()));
  }
}

ValidRequest ChatBody::validate(std::optional<int> default_max_tokens) const {
  ValidRequest valid = with_origins([&](const Field& body) { return validate_chat(body, default_max_tokens, model_); });
  valid.request.grammar_field = origin_of(valid.request.grammar_field);
  return valid;
}

int64_t ChatBody::count_tokens() const {
  return std::ssize(
      with_origins([&](const Field& body) { return encode_conversation(body, model_, TextLength::kAny); }));
}

Json& ChatBody::add_message(std::string_view role, Json content, const Field& origin) {
  Json& messages = (*body_)["messages"];
  messages.push_back({{"role", role}, {"content", std::move(content)}});
  origins_.emplace_back(last_message_path(), origin.path());
  return messages.back();
}

Json& ChatBody::assistant_message(const Field& origin) {
  Json& messages = (*body_)["messages"];
  const bool is_open = !messages.empty() && has_role(messages.back(), "assistant");
  return is_open ? messages.back() : add_message("assistant", "", origin);
}

std::string ChatBody::last_message_path() const { return fmt::format("messages[{}]", (*body_)["messages"].size() - 1); }

// A place is recorded after the places that hold it, so the last match is the closest.
std::string ChatBody::origin_of(const std::string& path) const {
  const auto found =
      std::find_if(origins_.rbegin(), origins_.rend(), [&](const auto& entry) { return is_within(path, entry.first); });
  return found != origins_.rend() ? found->second : path;
}

std::vector<Field> parts_of(const Field& content) {
  return content.is_text() ? std::vector{content} : content.items(kMaxMessages);
}

std::string_view read_result_part(const Field& part) {
  const bool is_media = !part.is_text() && std::ranges::contains(kMediaParts, part["type"].text());
  return is_media ? "[This part of the result is not text, and you cannot see it.]" : read_part(part);
}

std::string arguments_as_object(std::string_view text) {
  const std::string_view trimmed = trim_left(text);
  if (trimmed.empty()) return "{}";
  // The library would take a NUL for the end of the text.
  if (trimmed.starts_with('{') && !text.contains('\0') && Json::accept(text)) {
    return std::string(text);
  }
  std::string wrapped;
  JsonWriter(wrapped).begin_object().member("INVALID_JSON", text).end_object();
  return wrapped;
}

}  // namespace headrace
