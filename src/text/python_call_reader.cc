#include <fmt/format.h>

#include <cctype>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "text/call_reader.h"

namespace headrace {
namespace {

using namespace std::string_view_literals;

bool is_word_byte(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return std::isalnum(code) != 0 || "_.+-"sv.contains(byte) || (code >= 0x80 && byte != kTokenMark);
}

std::string json_escape(uint32_t code) {
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

// Rewrites a string in single, double or triple quotes as JSON, from after its first quote.
class StringReader {
 public:
  explicit StringReader(char quote) : quote_(quote) {}

  // Returns false, and leaves the byte, once the string has ended.
  bool take(char byte, ReplyBuilder& reply) {
    if (width_ == 0) {
      if (byte == quote_) {
        if (++run_ == 2) width_ = 1 + std::exchange(run_, 0);
        return true;
      }
      width_ = 1;
    }
    if (run_ == width_) return false;
    if (!escape_.empty() && take_escaped(byte, reply)) return true;
    if (byte == quote_) {
      ++run_;
      return true;
    }
    reply.add_to_string(std::string(std::exchange(run_, 0), quote_));
    if (byte == '\\') {
      escape_ = byte;
    } else {
      reply.add_to_string({&byte, 1});
    }
    return true;
  }

 private:
  // Returns false if the escape ended before this byte. As in Python, an unknown one stands for itself.
  bool take_escaped(char byte, ReplyBuilder& reply) {
    constexpr std::string_view kEscapes = "\\'\"abfnrtv";
    constexpr std::string_view kEscaped = "\\'\"\a\b\f\n\r\t\v";
    if (escape_.size() == 1 && (byte == '\n' || kEscapes.contains(byte))) {
      if (byte != '\n') reply.add_to_string(kEscaped.substr(kEscapes.find(byte), 1));
      escape_.clear();
      return true;
    }
    const char kind = escape_.size() == 1 ? byte : escape_[1];
    const bool is_hex = "xuU"sv.contains(kind);
    const size_t length = kind == 'U' ? 10 : kind == 'u' ? 6 : 4;
    const bool belongs = is_hex ? escape_.size() == 1 || std::isxdigit(static_cast<unsigned char>(byte)) != 0
                                : "01234567"sv.contains(byte);
    if (belongs) escape_ += byte;
    if (belongs && escape_.size() < length) return true;

    uint32_t code = 0;
    std::from_chars(escape_.data() + (is_hex ? 2 : 1), escape_.data() + escape_.size(), code, is_hex ? 16 : 8);
    if ((is_hex ? escape_.size() == length : escape_.size() > 1) && code <= 0x10FFFF) {
      reply.add_arguments(json_escape(code));
    } else {
      reply.add_to_string(escape_);
    }
    escape_.clear();
    return belongs;
  }

  char quote_;
  size_t width_ = 0;  // How many quotes close the string, once that is known.
  size_t run_ = 0;    // How many have come in a row.
  std::string escape_;
};

class PythonCallReader final : public CallReader {
 public:
  explicit PythonCallReader(bool announced) : announced_(announced) {}

  Step take(char byte, ReplyBuilder& reply) override {
    if (string_) {
      if (string_->take(byte, reply)) return Step::kTaken;
      string_.reset();
      reply.add_arguments("\"");
    }
    if (is_word_byte(byte)) {
      word_ += byte;
      return Step::kTaken;
    }
    return depth_ == 0 ? end_name(byte, reply) : take_punctuation(byte, reply);
  }

 private:
  Step end_name(char byte, ReplyBuilder& reply) {
    if (byte != '(' || word_.empty() || !(announced_ || reply.is_declared(word_))) return Step::kLeft;
    reply.open_call(std::exchange(word_, {}));
    reply.add_arguments("{");
    depth_ = 1;
    return Step::kTaken;
  }

  Step take_punctuation(char byte, ReplyBuilder& reply) {
    if (" \t\r\n"sv.contains(byte)) return Step::kTaken;
    if (!"=:,'\"([{}])"sv.contains(byte)) return Step::kLeft;
    const bool ends_key = byte == '=' || byte == ':';
    if (!word_.empty()) write_word(ends_key, reply);
    if (ends_key) {
      reply.add_arguments(":");
    } else if (byte == ',') {
      comma_ = true;
    } else if (byte == '"' || byte == '\'') {
      begin_item("\"", reply);
      string_.emplace(byte);
    } else if ("([{"sv.contains(byte)) {
      begin_item(byte == '{' ? "{" : "[", reply);
      ++depth_;
    } else {
      comma_ = false;
      reply.add_arguments(--depth_ == 0 || byte == '}' ? "}" : "]");
    }
    if (depth_ > 0) return Step::kTaken;
    reply.close_call();
    return Step::kTakenLast;
  }

  // A comma waits for the next item, because JSON allows none after the last.
  void begin_item(std::string_view json, ReplyBuilder& reply) {
    if (std::exchange(comma_, false)) reply.add_arguments(",");
    reply.add_arguments(json);
  }

  void write_word(bool is_key, ReplyBuilder& reply) {
    const std::string_view literal = is_key ? std::string_view() : as_json_literal(word_);
    begin_item(literal.empty() ? fmt::format("\"{}\"", word_) : std::string(literal), reply);
    word_.clear();
  }

  bool announced_;
  std::string word_;  // A name, key, number or constant.
  std::optional<StringReader> string_;
  int depth_ = 0;
  bool comma_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_python_call(bool announced) { return std::make_unique<PythonCallReader>(announced); }

}  // namespace headrace
