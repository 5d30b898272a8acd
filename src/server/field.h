// Reads a request's JSON. Whatever is wrong with it becomes a RequestError that names the place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/ids.h"
#include "core/json.h"

namespace headrace {

// A place in a request, such as `messages[2].content`. Null and absent are the same: the default applies.
class Field {
 public:
  Field() = default;
  Field(const Json* value, std::string path);

  explicit operator bool() const { return value_ != nullptr; }
  const Json* json() const { return value_; }
  const std::string& path() const { return path_; }

  bool is_text() const;
  bool is_number() const;
  bool equals(std::string_view json) const;

  // Both say "<path> <problem>".
  RequestError error(std::string_view problem) const;
  [[noreturn]] void refuse(std::string_view problem) const;
  const Field& required() const;

  // These refuse a value of another type, or outside the bounds.
  bool flag(bool fallback) const;
  std::optional<int64_t> integer(int64_t least, int64_t most) const;
  std::optional<double> number(double least, double most) const;
  std::optional<std::string_view> text() const;
  std::vector<Token> tokens(Token vocabulary_size) const;
  std::vector<Field> items(size_t most) const;
  std::vector<std::pair<std::string_view, Field>> members(size_t most) const;
  const Json* object() const;
  Field operator[](std::string_view key) const;

  // The first item, if this is a list that has one.
  Field front() const;

 private:
  const Json* list() const;
  Field item(size_t index) const;
  Field member(std::string_view key, const Json* value) const;

  const Json* value_ = nullptr;
  std::string path_;
};

// Parses in O(n log n) however wide the objects are. Of equal keys the last wins. `name` is the field in errors.
std::shared_ptr<Json> parse_json_object(std::string_view text, const std::string& name);

}  // namespace headrace
