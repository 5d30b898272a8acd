#include "server/field.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace headrace {
namespace {

// Clients that keep all numbers as doubles may write 16 as 16.0.
std::optional<int64_t> whole_number(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()}) return {};
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return {};
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p53) return {};
  return static_cast<int64_t>(number);
}

}  // namespace

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

bool Field::is_text() const { return value_ != nullptr && value_->is_string(); }

bool Field::is_number() const { return value_ != nullptr && value_->is_number(); }

bool Field::equals(std::string_view json) const { return value_ != nullptr && *value_ == Json::parse(json); }

RequestError Field::error(std::string_view problem) const { return {path_, fmt::format("{} {}", path_, problem)}; }

void Field::refuse(std::string_view problem) const { throw error(problem); }

const Field& Field::required() const {
  if (value_ == nullptr) refuse("is required");
  return *this;
}

bool Field::flag(bool fallback) const {
  if (value_ == nullptr) return fallback;
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

std::optional<int64_t> Field::integer(int64_t least, int64_t most) const {
  if (value_ == nullptr) return {};
  const std::optional<int64_t> number = whole_number(*value_);
  if (!number || *number < least || *number > most)
    refuse(fmt::format("must be an integer from {} to {}", least, most));
  return number;
}

std::optional<double> Field::number(double least, double most) const {
  if (value_ == nullptr) return {};
  if (!is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    refuse(fmt::format("must be a number from {} to {}", least, most));
  }
  return value_->get<double>();
}

std::optional<std::string_view> Field::text() const {
  if (value_ == nullptr) return {};
  if (!is_text()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

std::vector<Token> Field::tokens(Token vocabulary_size) const {
  std::vector<Token> tokens;
  if (list() == nullptr) return tokens;
  tokens.reserve(value_->size());
  for (const Json& value : *value_) {
    const int64_t id = whole_number(value).value_or(-1);
    if (id < 0 || id >= vocabulary_size) {
      refuse(
          fmt::format("must hold token ids from 0 to {}, and item {} is not one", vocabulary_size - 1, tokens.size()));
    }
    tokens.push_back(static_cast<Token>(id));
  }
  return tokens;
}

std::vector<Field> Field::items(size_t most) const {
  std::vector<Field> items;
  if (list() == nullptr) return items;
  if (value_->size() > most) refuse(fmt::format("has {} items, and the limit is {}", value_->size(), most));
  for (size_t index = 0; index < value_->size(); ++index) items.push_back(item(index));
  return items;
}

std::vector<std::pair<std::string_view, Field>> Field::members(size_t most) const {
  std::vector<std::pair<std::string_view, Field>> members;
  if (object() == nullptr) return members;
  if (value_->size() > most) refuse(fmt::format("has {} entries, and the limit is {}", value_->size(), most));
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>())
    members.emplace_back(key, member(key, &value));
  return members;
}

const Json* Field::object() const {
  if (value_ != nullptr && !value_->is_object()) refuse("must be an object");
  return value_;
}

Field Field::operator[](std::string_view key) const {
  if (object() == nullptr) return member(key, nullptr);
  const auto found = value_->find(key);
  return member(key, found != value_->end() ? &*found : nullptr);
}

Field Field::front() const { return value_ != nullptr && value_->is_array() && !value_->empty() ? item(0) : Field(); }

const Json* Field::list() const {
  if (value_ != nullptr && !value_->is_array()) refuse("must be a list");
  return value_;
}

Field Field::item(size_t index) const { return {&(*value_)[index], fmt::format("{}[{}]", path_, index)}; }

Field Field::member(std::string_view key, const Json* value) const {
  return {value, fmt::format("{}{}{:.64}", path_, path_.empty() ? "" : ".", key)};
}

}  // namespace headrace
