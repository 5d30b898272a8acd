#include <fmt/format.h>

#include <utility>
#include <variant>

#include "server/anthropic.h"
#include "server/chat_body.h"
#include "server/named_event.h"
#include "server/part_writer.h"

namespace headrace {
namespace {

using enum ReplyPart::Kind;

void write_block(JsonWriter& json, const ReplyPart& part) {
  json.begin_object();
  switch (part.kind) {
    case kReasoning:
      // A signature proves nothing here, but clients drop a block that has none.
      json.member("type", "thinking").member("thinking", part.text);
      json.member("signature", part.state == ReplyPart::State::kOpen ? "" : part.id);
      break;
    case kText:
      json.member("type", "text").member("text", part.text);
      break;
    case kCall:
      json.member("type", "tool_use").member("id", "toolu_" + part.id).member("name", part.name);
      json.key("input").literal(part.state == ReplyPart::State::kWhole ? arguments_as_object(part.text) : "{}");
      break;
  }
  json.end_object();
}

void write_delta(const ReplyPart& part, const char* type, const char* member, std::string_view text, std::string& out) {
  write_named_event("content_block_delta", out, [&](JsonWriter& json) {
    json.member("index", part.index).key("delta").begin_object().member("type", type).member(member, text).end_object();
  });
}

void write_stop(JsonWriter& json, const Finish& finish) {
  const auto* sequence = std::get_if<std::string>(&finish.stop_reason);
  if (sequence != nullptr) {
    json.member("stop_reason", "stop_sequence").member("stop_sequence", *sequence);
  } else {
    const char* stopped = finish.calls_tools ? "tool_use" : "end_turn";
    json.member("stop_reason", finish.stopped ? stopped : "max_tokens").member("stop_sequence", nullptr);
  }
}

// The three counts of input add up to the prompt.
void write_usage(JsonWriter& json, const Usage& usage) {
  json.key("usage").begin_object().member("input_tokens", usage.prompt_tokens - usage.cached_tokens);
  json.member("cache_read_input_tokens", usage.cached_tokens).member("cache_creation_input_tokens", 0);
  json.member("output_tokens", usage.completion_tokens).end_object();
}

class AnthropicWriter final : public PartWriter {
 public:
  AnthropicWriter(std::string id, std::string model_name) : id_(std::move(id)), model_name_(std::move(model_name)) {}

  Dialect dialect() const override { return Dialect::kAnthropic; }
  std::string_view heartbeat() const override { return "event: ping\ndata: {\"type\":\"ping\"}\n\n"; }

  void write_start(const Usage& usage, std::string& out) override {
    write_named_event("message_start", out, [&](JsonWriter& json) {
      begin_message(json.key("message"), usage);
      json.member("stop_reason", nullptr).member("stop_sequence", nullptr).end_object();
    });
  }

  void write_end(const Usage& usage, std::string& out) override {
    write_named_event("message_delta", out, [&](JsonWriter& json) {
      write_stop(json.key("delta").begin_object(), finish());
      write_usage(json.end_object(), usage);
    });
    write_named_event("message_stop", out, [](JsonWriter&) {});
  }

  void write_failure(const ApiError& error, std::string& out) const override {
    out += fmt::format("event: error\ndata: {}\n\n", error.response(dialect()).body);
  }

 private:
  void write_reply(const Usage& usage, std::string& out) const override {
    JsonWriter json(out);
    begin_message(json, usage);
    write_stop(json, finish());
    json.end_object();
  }

  void write_opening(const ReplyPart& part, std::string& out) override {
    write_named_event("content_block_start", out, [&](JsonWriter& json) {
      write_block(json.member("index", part.index).key("content_block"), part);
    });
  }

  void write_growth(const ReplyPart& part, std::string_view growth, std::string& out) override {
    switch (part.kind) {
      case kReasoning:
        return write_delta(part, "thinking_delta", "thinking", growth, out);
      case kText:
        return write_delta(part, "text_delta", "text", growth, out);
      case kCall:
        return write_delta(part, "input_json_delta", "partial_json", growth, out);
    }
  }

  void write_closing(const ReplyPart& part, std::string& out) override {
    if (part.kind == kReasoning) write_delta(part, "signature_delta", "signature", part.id, out);
    write_named_event("content_block_stop", out, [&](JsonWriter& json) { json.member("index", part.index); });
  }

  void begin_message(JsonWriter& json, const Usage& usage) const {
    json.begin_object().member("id", id_).member("type", "message").member("role", "assistant");
    json.member("model", model_name_).key("content").begin_array();
    for (const ReplyPart& part : parts()) write_block(json, part);
    write_usage(json.end_array(), usage);
  }

  std::string id_;
  std::string model_name_;
};

}  // namespace

std::shared_ptr<ReplyWriter> make_anthropic_writer(const std::string& id, const std::string& model_name) {
  return std::make_shared<AnthropicWriter>("msg_" + id, model_name);
}

}  // namespace headrace
