#include "text/reply_builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "text/unicode.h"

namespace headrace {
namespace {

constexpr size_t kLongestConstant = 8;  // "false", and some white space.

void append_unmarked(std::string_view text, std::string& out) {
  std::ranges::remove_copy(text, std::back_inserter(out), kTokenMark);
}

}  // namespace

void ReplyText::append(ReplyText later) {
  reasoning += later.reasoning;
  content += later.content;
  for (ToolCall& call : later.calls) {
    if (!calls.empty() && calls.back().index == call.index) {
      calls.back().arguments += call.arguments;
    } else {
      calls.push_back(std::move(call));
    }
  }
}

size_t ReplyText::bytes() const {
  size_t total = reasoning.size() + content.size();
  for (const ToolCall& call : calls) total += call.name.size() + call.arguments.size();
  return total;
}

void ReplyBuilder::add_reasoning(char byte) { append_unmarked({&byte, 1}, text_.reasoning); }

void ReplyBuilder::add_content(std::string_view text) { append_unmarked(text, text_.content); }

void ReplyBuilder::open_call(std::string_view name) {
  arguments_ = name.empty() ? Arguments::kNoCall : Arguments::kNone;
  if (name.empty()) return;
  text_.calls.push_back({.index = opened_++, .name = std::string(name)});
  const auto tool = tools_->find(name);
  parameters_ = tool != tools_->end() ? &tool->second : nullptr;
}

void ReplyBuilder::close_call() {
  if (arguments_ == Arguments::kNoCall) return;
  close_parameter();
  if (arguments_ != Arguments::kJson) add_arguments(arguments_ == Arguments::kNone ? "{}" : "}");
  arguments_ = Arguments::kNoCall;
  ++closed_;
}

void ReplyBuilder::add_arguments(std::string_view json) {
  if (arguments_ == Arguments::kNoCall || json.empty()) return;
  if (arguments_ == Arguments::kNone) arguments_ = Arguments::kJson;
  if (text_.calls.empty()) text_.calls.push_back({.index = opened_ - 1});
  append_unmarked(json, text_.calls.back().arguments);
}

void ReplyBuilder::add_to_string(std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view kEscapes = "\"\\bfnrt";
  for (const char byte : text) {
    if (const size_t index = kEscaped.find(byte); index != std::string_view::npos) {
      add_arguments(std::string{'\\', kEscapes[index]});
    } else if (static_cast<unsigned char>(byte) < ' ') {
      add_arguments(fmt::format("\\u{:04x}", static_cast<int>(byte)));
    } else {
      add_arguments({&byte, 1});
    }
  }
}

void ReplyBuilder::open_parameter(std::string_view key, std::string_view literal_starts) {
  close_parameter();
  if (arguments_ == Arguments::kNoCall) return;
  add_arguments(arguments_ == Arguments::kNone ? "{\"" : ",\"");
  add_to_string(key);
  add_arguments("\":");
  arguments_ = Arguments::kHeldValue;
  literal_starts_ = literal_starts;
  held_value_.clear();
}

void ReplyBuilder::add_to_value(char byte) {
  if (arguments_ == Arguments::kStringValue) return add_to_string({&byte, 1});
  if (arguments_ != Arguments::kHeldValue || byte == kTokenMark) return;
  held_value_ += byte;
  const char first = held_value_.front();
  const bool is_prose = std::isalpha(static_cast<unsigned char>(first)) != 0 && held_value_.size() > kLongestConstant;
  if (is_prose || !literal_starts_.contains(first)) begin_string_value();
}

void ReplyBuilder::close_parameter() {
  if (arguments_ != Arguments::kHeldValue && arguments_ != Arguments::kStringValue) return;
  if (arguments_ == Arguments::kHeldValue) {
    const std::string_view literal = as_json_literal(held_value_);
    add_arguments(literal);
    if (literal.empty()) begin_string_value();
  }
  if (arguments_ == Arguments::kStringValue) add_arguments("\"");
  arguments_ = Arguments::kParameters;
}

void ReplyBuilder::begin_string_value() {
  arguments_ = Arguments::kStringValue;
  add_arguments("\"");
  add_to_string(held_value_);
}

std::string_view ReplyBuilder::literal_starts(std::string_view key) const {
  if (parameters_ == nullptr) return {};
  const auto parameter = parameters_->find(key);
  return parameter != parameters_->end() ? parameter->second : std::string_view();
}

ReplyText ReplyBuilder::take() { return std::exchange(text_, {}); }

std::string_view as_json_literal(std::string_view value) {
  value = trim_left(trim_right(value));
  if (value == "True") return "true";
  if (value == "False") return "false";
  if (value == "None") return "null";
  // The library would take a NUL for the end of the text.
  return !value.contains('\0') && Json::accept(value) ? value : std::string_view();
}

}  // namespace headrace
