#include <cctype>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "core/json.h"
#include "text/call_reader.h"

namespace headrace {
namespace {

// Empty if `json` is not a string.
std::string decode_string(const std::string& json) {
  if (!json.starts_with('"')) return {};
  const Json value = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  return value.is_string() ? value.get<std::string>() : std::string();
}

// Arguments keep the model's own bytes. They stream if the name came first, and otherwise wait for the last brace.
class JsonCallReader final : public CallReader {
 public:
  explicit JsonCallReader(bool announced) : announced_(announced) {}

  Step take(char byte, ReplyBuilder& reply) override {
    if (!in_string_ && (byte == '<' || byte == kTokenMark)) return Step::kLeft;
    if (!in_string_ && depth_ == 0) {
      if (std::isspace(static_cast<unsigned char>(byte)) != 0) return Step::kTaken;
      if (byte == ':') return end_key();
      if (byte == ',' || byte == '}') return end_member(byte == '}', reply);
      if (key_.empty() && byte != '"') return Step::kLeft;
      if (byte == '{' && in_arguments() && !name_.empty() && !opened_) {
        reply.open_call(name_);
        opened_ = streaming_ = true;
      }
    }
    follow(byte);
    if (streaming_) {
      reply.add_arguments({&byte, 1});
      streaming_ = depth_ > 0;
      if (!streaming_) reply.close_call();
    } else if (byte != kTokenMark) {
      item_ += byte;
    }
    return Step::kTaken;
  }

 private:
  bool in_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  void follow(char byte) {
    if (std::exchange(escaped_, false)) return;
    if (byte == '"') in_string_ = !in_string_;
    escaped_ = in_string_ && byte == '\\';
    if (!in_string_ && (byte == '{' || byte == '[')) ++depth_;
    if (!in_string_ && (byte == '}' || byte == ']')) --depth_;
  }

  Step end_key() {
    key_ = decode_string(std::exchange(item_, {}));
    const bool fits = announced_ || opened_ || key_ == "name" || key_ == "type" || in_arguments();
    return fits ? Step::kTaken : Step::kLeft;
  }

  Step end_member(bool is_last, ReplyBuilder& reply) {
    if (key_ == "name") {
      name_ = decode_string(item_);
      if (!announced_ && !reply.is_declared(name_)) return Step::kLeft;
    } else if (in_arguments() && item_ != "null") {
      arguments_ = item_.starts_with('"') ? decode_string(item_) : item_;
    }
    key_.clear();
    item_.clear();
    if (!is_last) return Step::kTaken;
    if (!opened_) {
      reply.open_call(name_);
      reply.add_arguments(arguments_);
      reply.close_call();
    }
    return Step::kTakenLast;
  }

  bool announced_;
  std::string item_;  // The key or value that is being read.
  std::string key_;
  std::string name_;
  std::string arguments_;
  int depth_ = 0;  // Within a member's value.
  bool in_string_ = false;
  bool escaped_ = false;
  bool opened_ = false;
  bool streaming_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(bool announced) { return std::make_unique<JsonCallReader>(announced); }

}  // namespace headrace
