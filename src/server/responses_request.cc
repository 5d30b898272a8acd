// POST /v1/responses
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>

#include "server/chat_body.h"
#include "server/limits.h"
#include "server/messages.h"
#include "server/openai.h"
#include "server/responses.h"

namespace headrace {
namespace {

constexpr auto kOwnFields = std::to_array<std::string_view>(
    {"input", "instructions", "tools", "tool_choice", "reasoning", "text", "max_output_tokens", "stream_options"});

// The settings that a response repeats, with the JSON that stands for each if it is not given.
constexpr auto kRepeated = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"reasoning", "null"},
    {"temperature", "null"},
    {"text", R"({"format":{"type":"text"}})"},
    {"tool_choice", R"("auto")"},
    {"tools", "[]"},
    {"top_p", "null"},
});

constexpr std::string_view kNotStored = "needs stored responses, which this server lacks; send the whole conversation";

void refuse_unsupported(const Field& body) {
  for (const char* name : {"store", "background", "previous_response_id", "conversation", "prompt"}) {
    if (const Field field = body[name]; field && !field.equals("false")) field.refuse(kNotStored);
  }
  if (body["truncation"].text().value_or("disabled") != "disabled") body["truncation"].refuse("must be disabled");
  for (const Field& field : {body["context_management"], body["moderation"]}) {
    if (field && !field.equals("[]")) field.refuse("is not supported");
  }
  for (const Field& extra : body["include"].items(kMaxMessages)) {
    if (extra.text() == "message.output_text.logprobs")
      extra.refuse("is not supported; chat completions have logprobs");
  }
}

// Models know no namespaces, so a name takes its namespace as a prefix.
std::string joined_name(const Field& space, const Field& name) {
  const std::string_view own = read_tool_name(name);
  if (space.text().value_or("").empty()) return std::string(own);
  const std::string_view prefix = read_tool_name(space);
  return fmt::format("{}{}{}", prefix, prefix.ends_with("__") ? "" : "__", own);
}

void add_message(const Field& item, ChatBody& chat) {
  const std::string_view role = *item["role"].required().text();
  const std::vector<std::string_view> texts = read_content(item["content"].required());
  if (role == "user") return chat.add_user_message(texts, item);
  if (role == "system" || role == "developer") return chat.add_instructions(texts, item);
  if (role != "assistant") item["role"].refuse("must be one of user, assistant, system, developer");
  for (const std::string_view text : texts) chat.add_assistant_text(text, item);
}

// Another server's reasoning may have left only its summary.
void add_reasoning(const Field& item, ChatBody& chat) {
  const Field parts = item["content"].front() ? item["content"] : item["summary"];
  for (const Field& part : parts.items(kMaxMessages)) chat.add_reasoning(*part["text"].required().text(), item);
}

void add_item(const Field& item, ChatBody& chat) {
  const std::string_view type = item.required()["type"].text().value_or("message");
  if (type == "message") return add_message(item, chat);
  if (type == "reasoning") return add_reasoning(item, chat);
  if (type == "function_call" || type == "custom_tool_call") {
    // Codex hands back even a call that was cut off, and would be stuck for good if that were refused.
    Json arguments = type == "function_call" ? Json(arguments_as_object(*item["arguments"].required().text()))
                                             : Json{{kCustomInput, *item["input"].required().text()}};
    return chat.add_call(item["call_id"], joined_name(item["namespace"], item["name"]), std::move(arguments), item);
  }
  if (type == "function_call_output" || type == "custom_tool_call_output") {
    std::vector<std::string_view> lines;
    for (const Field& part : parts_of(item["output"].required())) lines.push_back(read_result_part(part));
    return chat.add_result(item["call_id"], fmt::to_string(fmt::join(lines, "\n")), item);
  }
  if (type == "item_reference") item.refuse(kNotStored);
  item["type"].refuse(fmt::format("is {:.64}, which is not supported", type));
}

void add_input(const Field& body, ChatBody& chat) {
  if (const std::string_view text = body["instructions"].text().value_or(""); !text.empty()) {
    chat.add_instructions({&text, 1}, body["instructions"]);
  }
  const Field input = body["input"].required();
  if (input.is_text()) return chat.add_user_message(read_content(input), input);
  for (const Field& item : input.items(kMaxMessages)) add_item(item, chat);
}

Json custom_parameters(const Field& format) {
  std::string description = "The tool's whole input, as raw text.";
  if (format["type"].text() == "grammar") {
    description += fmt::format(" It must match this {} grammar:\n{}", *format["syntax"].required().text(),
                               *format["definition"].required().text());
  }
  const Json input{{"type", "string"}, {"description", description}};
  return {{"type", "object"},
          {"properties", {{kCustomInput, input}}},
          {"required", Json::array({kCustomInput})},
          {"additionalProperties", false}};
}

void add_tool(const Field& tool, const Field& space, std::string_view preface, ChatBody& chat, ResponseHead& head) {
  const std::string_view type = *tool.required()["type"].required().text();
  if (type != "function" && type != "custom") {
    tool["type"].refuse(fmt::format("is {:.64}, and only function, custom and namespace are supported", type));
  }
  const bool is_custom = type == "custom";
  const Json custom = is_custom ? custom_parameters(tool["format"]) : Json();
  const FunctionTool function{.name = joined_name(space, tool["name"]),
                              .description = fmt::format("{}{}{}", preface, preface.empty() ? "" : "\n\n",
                                                         tool["description"].text().value_or("")),
                              .parameters = is_custom ? Field(&custom, tool.path()) : tool["parameters"],
                              .strict = tool["strict"].flag(false)};
  chat.add_tool(function, tool);
  head.tools[function.name] = {.name = std::string(*tool["name"].text()),
                               .space = std::string(space.text().value_or("")),
                               .is_custom = is_custom};
}

void add_tools(const Field& tools, ChatBody& chat, ResponseHead& head) {
  for (const Field& tool : tools.items(kMaxMessages)) {
    const std::string_view type = *tool.required()["type"].required().text();
    if (type == "namespace") {
      std::string_view preface = tool["description"].text().value_or("");
      for (const Field& member : tool["tools"].required().items(kMaxMessages)) {
        add_tool(member, tool["name"].required(), std::exchange(preface, ""), chat, head);
      }
    } else if (!type.starts_with("web_search")) {  // Codex offers it to every server. Here it is never called.
      add_tool(tool, {}, "", chat, head);
    }
  }
}

void set_tool_choice(const Field& choice, ChatBody& chat) {
  if (!choice || choice.is_text()) return chat.copy("tool_choice", choice);
  const std::string_view type = *choice["type"].required().text();
  if (type != "function" && type != "custom") choice["type"].refuse("must be function or custom");
  chat.force_call(joined_name(choice["namespace"], choice["name"]), choice["name"]);
}

void set_format(const Field& format, ChatBody& chat) {
  if (!format) return;
  const std::string_view type = *format["type"].required().text();
  if (type == "json_schema") return chat.set_schema(format["schema"], format["strict"].flag(true));
  if (type != "text" && type != "json_object") format["type"].refuse("must be one of text, json_object, json_schema");
  chat.copy("response_format", format);
}

ChatBody translate(const Field& body, const ServedModel& model, ResponseHead& head) {
  refuse_unsupported(body);
  ChatBody chat(body, kOwnFields, body["input"], model);
  add_input(body, chat);
  add_tools(body["tools"], chat, head);
  set_tool_choice(body["tool_choice"], chat);
  set_format(body["text"]["format"], chat);
  chat.copy("verbosity", body["text"]["verbosity"]);
  chat.copy("reasoning_effort", body["reasoning"]["effort"]);
  chat.copy("max_tokens", body["max_output_tokens"]);
  return chat;
}

}  // namespace

std::variant<HttpResponse, Job> read_response(const Field& body, std::string_view request_id_header,
                                              const ServedModel& model) {
  ResponseHead head{.id = "resp_" + read_request_id(body, request_id_header), .model_name = model.names.front()};
  const ChatBody chat = translate(body, model, head);
  for (const auto& [name, unstated] : kRepeated) {
    head.settings.emplace_back(name, body[name] ? body[name].json()->dump() : std::string(unstated));
  }
  const std::shared_ptr<ReplyWriter> writer = make_responses_writer(std::move(head));
  try {
    return make_job(chat.validate(model.defaults.max_new_tokens), writer);
  } catch (const PromptTooLong& cause) {
    const ApiError error(400, cause.what(), cause.field(), "context_length_exceeded");
    if (!body["stream"].flag(false)) return error.response(Dialect::kResponses);
    // Codex knows an overflow, and shortens its conversation, only if it comes as a failed stream.
    HttpResponse response{.content_type = "text/event-stream; charset=utf-8"};
    writer->write_start({}, response.body);
    writer->write_failure(error, response.body);
    return response;
  }
}

}  // namespace headrace
