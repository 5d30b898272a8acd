#include "server/openai.h"

#include <fmt/format.h>

#include <ctime>
#include <utility>
#include <variant>

#include "server/limits.h"
#include "server/random_id.h"

namespace headrace {
namespace {

constexpr std::string_view kLastEvent = "data: [DONE]\n\n";

struct Unsupported {
  std::string_view name;
  std::string_view neutral = "null";  // The JSON value with which the field asks for nothing.
};

constexpr Unsupported kUnsupported[] = {
    {"allowed_token_ids"},
    {"audio"},
    {"bad_words", "[]"},
    {"best_of", "1"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"logprob_token_ids", "[]"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", R"(["text"])"},
    {"prompt_embeds", "[]"},
    {"repetition_detection"},
    {"return_prompt_text", "false"},
    {"store", "false"},
    {"stream_interval", "1"},
    {"suffix", R"("")"},
    {"use_beam_search", "false"},
    {"verbosity", R"("medium")"},
    {"vllm_xargs", "{}"},
    {"web_search_options"},
};

void write_ids(JsonWriter& json, bool shown, std::span<const Token> tokens) {
  if (shown) {
    json.array(tokens);
  } else {
    json.value(nullptr);
  }
}

}  // namespace

void refuse_unsupported_fields(const Field& body) {
  for (const auto& [name, neutral] : kUnsupported) {
    if (const Field field = body[name]; field && !field.equals(neutral)) {
      field.refuse(fmt::format("is not supported; leave it out, or set it to {}", neutral));
    }
  }
}

std::string read_request_id(const Field& body, std::string_view header) {
  const Field field = body["request_id"];
  const std::string_view given = header.empty() ? field.text().value_or("") : header;
  if (given.size() > kMaxRequestIdBytes) field.refuse(fmt::format("must be at most {} bytes", kMaxRequestIdBytes));
  return given.empty() ? random_id() : std::string(given);
}

OpenAiWriter::OpenAiWriter(std::shared_ptr<const Request> request, const ServedModel& model, std::string id,
                           const char* object)
    : request_(std::move(request)), model_(model), id_(std::move(id)), object_(object), created_(std::time(nullptr)) {}

void OpenAiWriter::write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) {
  write_object(choices, &usage, out);
}

void OpenAiWriter::write_chunk(const ChoiceOutput& output, std::string& out) {
  const Usage so_far{std::ssize(request_->prompt_of(output.index).tokens), output.tokens_so_far, output.cached_tokens};
  write_event({&output, 1}, request_->continuous_usage ? &so_far : nullptr, out);
}

void OpenAiWriter::write_end(const Usage& usage, std::string& out) {
  if (request_->include_usage) write_event({}, &usage, out);
  out += kLastEvent;
}

void OpenAiWriter::write_failure(const ApiError& error, std::string& out) const {
  out += fmt::format("data: {}\n\n{}", error.response(dialect()).body, kLastEvent);
}

void OpenAiWriter::write_prompt_members(JsonWriter& json, const ChoiceOutput& output) const {
  json.key("prompt_logprobs");
  if (output.first && request_->prompt_logprobs) {
    logprobs().write_prompt(json, output.prompt_scores);
  } else {
    json.value(nullptr);
  }
  write_ids(json.key("prompt_token_ids"), output.first && request_->return_token_ids,
            request_->prompt_of(output.index).tokens);
}

void OpenAiWriter::write_event(std::span<const ChoiceOutput> choices, const Usage* usage, std::string& out) {
  out += "data: ";
  write_object(choices, usage, out);
  out += "\n\n";
}

void OpenAiWriter::write_object(std::span<const ChoiceOutput> choices, const Usage* usage, std::string& out) {
  JsonWriter json(out);
  json.begin_object().member("id", id_).member("object", object_).member("created", created_);
  json.member("model", model_.names.front()).member("system_fingerprint", nullptr).key("choices").begin_array();
  for (const ChoiceOutput& output : choices) write_choice(json, output);
  json.end_array();
  if (!choices.empty()) write_reply_members(json, choices.front());
  json.key("usage");
  if (usage != nullptr) {
    json.begin_object().member("prompt_tokens", usage->prompt_tokens);
    json.member("completion_tokens", usage->completion_tokens);
    json.member("total_tokens", usage->prompt_tokens + usage->completion_tokens);
    json.key("prompt_tokens_details").begin_object().member("cached_tokens", usage->cached_tokens).end_object();
    json.end_object();
  } else {
    json.value(nullptr);
  }
  json.end_object();
}

void OpenAiWriter::write_choice(JsonWriter& json, const ChoiceOutput& output) {
  json.begin_object().member("index", output.index);
  write_choice_members(json, output);
  if (output.finish) {
    json.member("finish_reason", output.finish->name());
    std::visit([&](const auto& reason) { json.member("stop_reason", reason); }, output.finish->stop_reason);
  } else {
    json.member("finish_reason", nullptr).member("stop_reason", nullptr);
  }
  write_ids(json.key("token_ids"), request_->return_token_ids, output.tokens);
  json.end_object();
}

}  // namespace headrace
