#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

// Appends one JSON value to a string, with no tree in between. What it writes is valid whatever it is given:
// bytes that are not UTF-8 become U+FFFD, and a number that is not finite becomes null.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& begin_object() { return open('{'); }
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_array() { return open('['); }
  JsonWriter& end_array() { return close(']'); }
  JsonWriter& key(std::string_view name);

  JsonWriter& value(std::nullptr_t) { return literal("null"); }
  JsonWriter& value(std::string_view text);
  JsonWriter& value(const char* text) { return value(std::string_view(text)); }
  JsonWriter& value(float number);
  JsonWriter& value(std::integral auto number) { return integer(static_cast<int64_t>(number)); }
  JsonWriter& value(bool) = delete;

  // The one exception: the caller answers for `text` being JSON.
  JsonWriter& literal(std::string_view text);

  template <typename T>
  JsonWriter& value(const std::optional<T>& maybe) {
    return maybe ? value(*maybe) : value(nullptr);
  }

  JsonWriter& array(const auto& values) {
    begin_array();
    for (const auto& each : values) value(each);
    return end_array();
  }

  JsonWriter& member(std::string_view name, const auto& content) { return key(name).value(content); }

 private:
  JsonWriter& open(char bracket);
  JsonWriter& close(char bracket);
  JsonWriter& integer(int64_t number);

  std::string& out_;
  bool needs_comma_ = false;
};

}  // namespace headrace
