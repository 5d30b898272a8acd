#include <array>
#include <atomic>
#include <ctime>
#include <optional>

#include "core/error.h"
#include "server/named_event.h"
#include "server/part_writer.h"
#include "server/responses.h"

namespace headrace {
namespace {

enum class ItemKind : uint8_t { kReasoning, kMessage, kFunctionCall, kCustomCall };

struct ItemNames {
  const char* type;
  const char* id_prefix;
  const char* delta_event;
  const char* done_event;
  const char* text_member;
};

constexpr std::array kItemNames{
    ItemNames{"reasoning", "rs_", "response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    ItemNames{"message", "msg_", "response.output_text.delta", "response.output_text.done", "text"},
    ItemNames{"function_call", "fc_", "response.function_call_arguments.delta", "response.function_call_arguments.done",
              "arguments"},
    ItemNames{"custom_tool_call", "ctc_", "response.custom_tool_call_input.delta",
              "response.custom_tool_call_input.done", "input"},
};

// If the model did not keep to the one parameter, the tool gets what it wrote, and can say what is wrong with that.
std::string custom_input(const ReplyPart& call) {
  if (call.state != ReplyPart::State::kWhole) return "";
  try {
    const std::shared_ptr<Json> arguments = parse_json_object(call.text, "arguments");
    return std::string(Field(arguments.get(), "")[kCustomInput].text().value_or(call.text));
  } catch (const RequestError&) {
    return call.text;
  }
}

// A part of the reply, as an item of the output.
class Item {
 public:
  Item(const ReplyPart& part, const ResponseHead& head) : part_(part) {
    if (const auto found = head.tools.find(part.name); found != head.tools.end()) tool_ = &found->second;
  }

  ItemKind kind() const {
    if (part_.kind == ReplyPart::Kind::kReasoning) return ItemKind::kReasoning;
    if (part_.kind == ReplyPart::Kind::kText) return ItemKind::kMessage;
    return tool_ != nullptr && tool_->is_custom ? ItemKind::kCustomCall : ItemKind::kFunctionCall;
  }

  const ItemNames& names() const { return kItemNames[static_cast<size_t>(kind())]; }
  bool has_content() const { return part_.kind != ReplyPart::Kind::kCall; }
  std::string text() const { return kind() == ItemKind::kCustomCall ? custom_input(part_) : part_.text; }

  void write(JsonWriter& json) const {
    constexpr std::array kStatuses{"in_progress", "completed", "incomplete"};
    json.begin_object().member("type", names().type).member("id", names().id_prefix + part_.id);
    json.member("status", kStatuses[static_cast<size_t>(part_.state)]);
    if (kind() == ItemKind::kReasoning) json.key("summary").literal("[]").member("encrypted_content", nullptr);
    if (kind() == ItemKind::kMessage) json.member("role", "assistant");
    if (has_content()) {
      json.key("content").begin_array();
      if (part_.state != ReplyPart::State::kOpen) write_content(json);
      json.end_array();
    } else {
      json.member("call_id", "call_" + part_.id).member("name", tool_ != nullptr ? tool_->name : part_.name);
      if (tool_ != nullptr && !tool_->space.empty()) json.member("namespace", tool_->space);
      json.member(names().text_member, text());
    }
    json.end_object();
  }

  void write_content(JsonWriter& json) const {
    const bool is_message = kind() == ItemKind::kMessage;
    json.begin_object().member("type", is_message ? "output_text" : "reasoning_text").member("text", part_.text);
    if (is_message) json.key("annotations").literal("[]").key("logprobs").literal("[]");
    json.end_object();
  }

  // The members with which an event points to this item's text.
  JsonWriter& write_place(JsonWriter& json) const {
    json.member("item_id", names().id_prefix + part_.id).member("output_index", part_.index);
    return has_content() ? json.member("content_index", 0) : json;
  }

 private:
  const ReplyPart& part_;
  const DeclaredTool* tool_ = nullptr;
};

class ResponsesWriter final : public PartWriter {
 public:
  explicit ResponsesWriter(ResponseHead head) : head_(std::move(head)) {}

  Dialect dialect() const override { return Dialect::kResponses; }
  std::string_view heartbeat() const override { return ": ping\n\n"; }

  void write_start(const Usage& /*usage*/, std::string& out) override {
    for (const char* name : {"response.created", "response.in_progress"}) {
      write_event(name, out, [&](JsonWriter& json) { write_without_output(json.key("response"), nullptr); });
    }
  }

  void write_end(const Usage& usage, std::string& out) override {
    write_event(finish().stopped ? "response.completed" : "response.incomplete", out,
                [&](JsonWriter& json) { write_finished(json.key("response"), usage); });
  }

  void write_failure(const ApiError& error, std::string& out) const override {
    write_event("response.failed", out, [&](JsonWriter& json) { write_without_output(json.key("response"), &error); });
  }

 private:
  void write_reply(const Usage& usage, std::string& out) const override {
    JsonWriter json(out);
    write_finished(json, usage);
  }

  void write_opening(const ReplyPart& part, std::string& out) override {
    write_item_event("response.output_item.added", part, out);
    write_content_event("response.content_part.added", part, out);
  }

  // A custom tool's input is known only when its call is whole.
  void write_growth(const ReplyPart& part, std::string_view growth, std::string& out) override {
    const Item item(part, head_);
    if (item.kind() != ItemKind::kCustomCall) write_text_event(item.names().delta_event, item, "delta", growth, out);
  }

  void write_closing(const ReplyPart& part, std::string& out) override {
    const Item item(part, head_);
    const std::string text = item.text();
    if (item.kind() == ItemKind::kCustomCall) write_text_event(item.names().delta_event, item, "delta", text, out);
    write_text_event(item.names().done_event, item, item.names().text_member, text, out);
    write_content_event("response.content_part.done", part, out);
    write_item_event("response.output_item.done", part, out);
  }

  void write_event(const char* name, std::string& out, const auto& write_members) const {
    write_named_event(name, out, [&](JsonWriter& json) { write_members(json.member("sequence_number", events_++)); });
  }

  void write_item_event(const char* name, const ReplyPart& part, std::string& out) const {
    write_event(name, out, [&](JsonWriter& json) {
      Item(part, head_).write(json.member("output_index", part.index).key("item"));
    });
  }

  void write_content_event(const char* name, const ReplyPart& part, std::string& out) const {
    const Item item(part, head_);
    if (!item.has_content()) return;
    write_event(name, out, [&](JsonWriter& json) { item.write_content(item.write_place(json).key("part")); });
  }

  void write_text_event(const char* name, const Item& item, const char* member, std::string_view text,
                        std::string& out) const {
    write_event(name, out, [&](JsonWriter& json) {
      item.write_place(json).member(member, text);
      if (item.kind() == ItemKind::kMessage) json.key("logprobs").literal("[]");
    });
  }

  void begin_response(JsonWriter& json, const char* status) const {
    json.begin_object().member("id", head_.id).member("object", "response").member("created_at", created_);
    json.member("status", status).member("model", head_.model_name).key("store").literal("false");
    for (const auto& [name, value] : head_.settings) json.key(name).literal(value);
  }

  // Reads nothing that another thread may be changing.
  void write_without_output(JsonWriter& json, const ApiError* error) const {
    begin_response(json, error != nullptr ? "failed" : "in_progress");
    json.key("output").literal("[]").member("usage", nullptr).member("incomplete_details", nullptr).key("error");
    if (error != nullptr) {
      const char* general = error->status() < 500 ? "invalid_prompt" : "server_error";
      json.begin_object().member("code", error->code().value_or(general)).member("message", error->what()).end_object();
    } else {
      json.value(nullptr);
    }
    json.end_object();
  }

  void write_finished(JsonWriter& json, const Usage& usage) const {
    begin_response(json, finish().stopped ? "completed" : "incomplete");
    json.member("error", nullptr).key("incomplete_details");
    json.literal(finish().stopped ? "null" : R"({"reason":"max_output_tokens"})").key("output").begin_array();
    for (const ReplyPart& part : parts()) Item(part, head_).write(json);
    json.end_array().key("usage").begin_object().member("input_tokens", usage.prompt_tokens);
    json.key("input_tokens_details").begin_object().member("cached_tokens", usage.cached_tokens);
    json.member("cache_write_tokens", 0).end_object().member("output_tokens", usage.completion_tokens);
    json.key("output_tokens_details").begin_object().member("reasoning_tokens", reasoning_tokens()).end_object();
    json.member("total_tokens", usage.prompt_tokens + usage.completion_tokens).end_object().end_object();
  }

  ResponseHead head_;
  int64_t created_ = std::time(nullptr);
  mutable std::atomic<int64_t> events_ = 0;
};

}  // namespace

std::shared_ptr<ReplyWriter> make_responses_writer(ResponseHead head) {
  return std::make_shared<ResponsesWriter>(std::move(head));
}

}  // namespace headrace
