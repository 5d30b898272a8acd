// POST /v1/chat/completions
#include <memory>
#include <utility>

#include "server/conversation.h"
#include "server/openai.h"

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
    json.member("content", output.text).end_object().key("logprobs");
    if (request().logprobs) {
      logprobs().write_content(json, output.scores);
    } else {
      json.value(nullptr);
    }
  }

  void write_reply_members(JsonWriter& json, const ChoiceOutput& first_choice) override {
    write_prompt_members(json, first_choice);
  }
};

// The model may see tools, but nothing parses its calls.
void refuse_tool_calls(const Field& body) {
  body["parallel_tool_calls"].flag(true);  // Either value holds for a reply that makes no call.
  const Field choice = body["tool_choice"];
  const bool has_tools = static_cast<bool>(body["tools"].front());
  if (choice.equals(R"("none")")) return;
  if (choice && (has_tools || !choice.equals(R"("auto")"))) {
    choice.refuse(R"(must be "none", because calling tools is not supported)");
  }
  if (has_tools) body["tools"].refuse(R"(needs tool_choice to be "none", because calling tools is not supported)");
}

std::optional<int> read_top_logprobs(const Field& body) {
  const auto count = static_cast<int>(body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].flag(false)) return count;
  if (count > 0) body["top_logprobs"].refuse("needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

Job read_chat_completion(const Field& body, std::string_view request_id_header, const ServedModel& model) {
  refuse_unsupported_fields(body);
  refuse_tool_calls(body);
  if (body["echo"].flag(false)) body["echo"].refuse("is not supported in chat; /v1/completions has it");
  ValidRequest valid =
      validate_request(body,
                       {.prompt = body["messages"],
                        .prompts = {{.tokens = encode_conversation(body, model, prompt_length(body))}},
                        .max_tokens = body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"],
                        .default_max_tokens = model.defaults.max_new_tokens,
                        .logprobs = body["logprobs"],
                        .top_logprobs = read_top_logprobs(body),
                        .starts_text = !body["continue_final_message"].flag(false)},
                       model);
  return make_job<ChatWriter>(std::move(valid), model, read_request_id(body, request_id_header));
}

}  // namespace headrace
