#include "server/chat_completions.h"

#include <memory>
#include <utility>

#include "server/conversation.h"
#include "server/kimi_k3_prompt.h"
#include "server/openai.h"
#include "server/random_id.h"
#include "server/response_format.h"
#include "server/tool_choice.h"

namespace headrace {
namespace {

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(const std::shared_ptr<const Request>& request, const ServedModel& model, const std::string& id)
      : OpenAiWriter(request, model, "chatcmpl-" + id, request->stream ? "chat.completion.chunk" : "chat.completion") {}

 private:
  // The role goes out with the first token: load generators take the first chunk as the time of that token.
  void write_choice_members(JsonWriter& json, const ChoiceOutput& output) override {
    json.key(request().stream ? "delta" : "message").begin_object();
    if (output.first) json.member("role", "assistant").member("refusal", nullptr);
    write_text(json, output.text, output.first);
    if (!output.text.calls.empty()) write_calls(json, output.text.calls);
    json.end_object().key("logprobs");
    if (request().logprobs) {
      logprobs().write_content(json, output.scores);
    } else {
      json.value(nullptr);
    }
  }

  // Clients are split over the name of the reasoning, so it has both.
  void write_text(JsonWriter& json, const ReplyText& text, bool first) const {
    if (!request().stream && text.content.empty() && !text.calls.empty()) {
      json.member("content", nullptr);
    } else {
      json.member("content", text.content);
    }
    for (const char* name : {"reasoning", "reasoning_content"}) {
      if (!text.reasoning.empty()) {
        json.member(name, text.reasoning);
      } else if (first) {
        json.member(name, nullptr);
      }
    }
  }

  void write_calls(JsonWriter& json, std::span<const ToolCall> calls) const {
    json.key("tool_calls").begin_array();
    for (const ToolCall& call : calls) {
      const bool begins = !call.name.empty();
      json.begin_object();
      if (request().stream) json.member("index", call.index);
      if (begins) json.member("id", "call_" + random_id()).member("type", "function");
      json.key("function").begin_object();
      if (begins) json.member("name", call.name);
      json.member("arguments", call.arguments).end_object().end_object();
    }
    json.end_array();
  }

  void write_reply_members(JsonWriter& json, const ChoiceOutput& first_choice) override {
    write_prompt_members(json, first_choice);
  }
};

std::optional<int> read_top_logprobs(const Field& body) {
  const auto count = static_cast<int>(body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].flag(false)) return count;
  if (count > 0) body["top_logprobs"].refuse("needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

ValidRequest validate_chat(const Field& body, std::optional<int> default_max_tokens, const ServedModel& model) {
  refuse_unsupported_fields(body);
  if (body["echo"].flag(false)) body["echo"].refuse("is not supported in chat; /v1/completions has it");
  return validate_request(body,
                          {.prompt = body["messages"],
                           .prompts = {{.tokens = encode_conversation(body, model, prompt_length(body))}},
                           .max_tokens = body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"],
                           .default_max_tokens = default_max_tokens,
                           .logprobs = body["logprobs"],
                           .top_logprobs = read_top_logprobs(body),
                           .starts_text = !body["continue_final_message"].flag(false),
                           .output = {.content = read_content_rule(body), .chat = read_chat_rules(body, model)}},
                          model);
}

Job read_chat_completion(const Field& body, std::string_view request_id_header, const ServedModel& model) {
  ValidRequest valid = validate_chat(body, model.defaults.max_new_tokens, model);
  if (model.chat_template->family() == ChatFamily::kKimiK3) check_as_moonshot_does(body);
  return make_job<ChatWriter>(std::move(valid), model, read_request_id(body, request_id_header));
}

}  // namespace headrace
