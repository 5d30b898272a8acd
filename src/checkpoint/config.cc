#include "checkpoint/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "core/error.h"

namespace headrace {
namespace {

// How values of one type are recognised, and named in messages.
template <typename T>
struct Kind;

template <>
struct Kind<bool> {
  static constexpr std::string_view kName = "true or false";
  static bool matches(const SortedJson& value) { return value.is_boolean(); }
};

template <>
struct Kind<int> {
  static constexpr std::string_view kName = "a 32-bit integer";
  static bool matches(const SortedJson& value) {
    return value.is_number_integer() && std::abs(value.get<double>()) <= std::numeric_limits<int>::max();
  }
};

template <>
struct Kind<double> {
  static constexpr std::string_view kName = "a number";
  static bool matches(const SortedJson& value) { return value.is_number(); }
};

template <>
struct Kind<std::string> {
  static constexpr std::string_view kName = "a string";
  static bool matches(const SortedJson& value) { return value.is_string(); }
};

// Short, whatever the value's size and depth.
std::string describe(const SortedJson* value) {
  constexpr size_t kLongest = 80;
  if (value == nullptr) return "missing";
  if (value->is_structured()) return value->is_array() ? "a list" : "an object";
  return value->dump(-1, ' ', /*ensure_ascii=*/true).substr(0, kLongest);
}

}  // namespace

Config Config::read(const std::filesystem::path& path) {
  auto object = std::make_shared<const SortedJson>(read_json_file(path));
  if (!object->is_object()) throw SetupError(fmt::format("{} must hold a JSON object", path.string()));
  return {std::move(object), path.string() + ": "};
}

Config Config::read_optional(const std::filesystem::path& path) {
  return std::filesystem::exists(path) ? read(path) : Config(nullptr, path.string() + ": ");
}

Config Config::merged(std::string_view object, std::string_view source) const {
  const SortedJson changes = SortedJson::parse(object);
  if (changes.empty()) return *this;
  SortedJson result = object_ ? *object_ : SortedJson::object();
  result.update(changes, /*merge_objects=*/true);
  return {std::make_shared<const SortedJson>(std::move(result)),
          fmt::format("{}{}{}: ", place_, place_.empty() ? "" : "with ", source)};
}

bool Config::is_null(std::string_view key) const { return object_ && object_->contains(key) && !has(key); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  if (!object_) return keys;
  for (const auto& entry : object_->get_ref<const SortedJson::object_t&>()) keys.push_back(entry.first);
  return keys;
}

Config Config::section(std::string_view key) const {
  const SortedJson* value = lookup(key);
  if (value != nullptr && !value->is_object()) refuse(key, "but must be an object");
  return {{object_, value}, fmt::format("{}{}.", place_, key)};
}

template <typename T>
std::optional<T> Config::find(std::string_view key) const {
  const SortedJson* value = lookup(key);
  if (value == nullptr) return std::nullopt;
  if constexpr (requires { Kind<T>::kName; }) {
    if (!Kind<T>::matches(*value)) refuse(key, fmt::format("but must be {}", Kind<T>::kName));
    return value->get<T>();
  } else {
    using Entry = typename T::value_type;
    T list;
    for (const SortedJson& entry : *value) {  // A single value iterates over itself.
      if (value->is_object() || !Kind<Entry>::matches(entry)) {
        refuse(key, fmt::format("but must list values that are each {}", Kind<Entry>::kName));
      }
      list.push_back(entry.get<Entry>());
    }
    return list;
  }
}

template std::optional<bool> Config::find(std::string_view) const;
template std::optional<int> Config::find(std::string_view) const;
template std::optional<double> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int>> Config::find(std::string_view) const;
template std::optional<std::vector<std::string>> Config::find(std::string_view) const;

int Config::integer(std::string_view key, int least, int most, std::optional<int> fallback) const {
  const int value = fallback && !has(key) ? *fallback : get<int>(key);
  if (value < least || value > most) refuse(key, fmt::format("but must be from {} to {}", least, most));
  return value;
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = fallback && !has(key) ? *fallback : get<double>(key);
  if (value <= 0 || value > std::numeric_limits<float>::max()) refuse(key, "but must be positive and finite in fp32");
  return value;
}

std::string Config::choice(std::string_view key, std::initializer_list<std::string_view> words,
                           std::optional<std::string_view> fallback) const {
  std::string word = fallback && !has(key) ? std::string(*fallback) : get<std::string>(key);
  if (!std::ranges::contains(words, word)) {
    refuse(key, fmt::format("but Headrace supports only {:?}", fmt::join(words, ", ")));
  }
  return word;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const SortedJson* value = lookup(key);
  return value != nullptr && value->is_number() ? get<int>(key) != 0 : find<bool>(key).value_or(fallback);
}

void Config::expect(std::string_view key, bool value) const { expect_value(key, value); }
void Config::expect(std::string_view key, int value) const { expect_value(key, value); }
void Config::expect(std::string_view key, const char* value) const { expect_value(key, value); }

void Config::expect_absent(std::string_view key) const {
  if (has(key)) refuse(key, "but Headrace does not support this setting");
}

void Config::refuse(std::string_view key, std::string_view objection) const {
  throw SetupError(fmt::format("{}{} is {}, {}", place_, key, describe(lookup(key)), objection));
}

const SortedJson* Config::lookup(std::string_view key) const {
  if (!object_) return nullptr;
  const auto entry = object_->find(key);
  return entry == object_->end() || entry->is_null() ? nullptr : &*entry;
}

void Config::expect_value(std::string_view key, const SortedJson& value) const {
  const SortedJson* found = lookup(key);
  if (found != nullptr && *found != value) refuse(key, fmt::format("but Headrace supports only {}", describe(&value)));
}

}  // namespace headrace
