// Typed access to a checkpoint's JSON settings. Every failure is a SetupError that names the file and the key.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"

namespace headrace {

// An object in a JSON file. A key whose value is null counts as absent.
class Config {
 public:
  Config() = default;
  static Config read(const std::filesystem::path& path);

  // Gives an empty config if the file does not exist.
  static Config read_optional(const std::filesystem::path& path);

  // With a JSON object merged into it, level by level. Messages then name the `source` of that object too.
  Config merged(std::string_view object, std::string_view source) const;

  bool has(std::string_view key) const { return lookup(key) != nullptr; }
  bool is_null(std::string_view key) const;  // For the rare key whose null differs from its default.
  std::vector<std::string> keys() const;

  // The object under `key`, which is empty if the key is absent.
  Config section(std::string_view key) const;

  // T is bool, int, double, std::string, or a std::vector of int or std::string. One value passes for a list of one.
  template <typename T>
  std::optional<T> find(std::string_view key) const;

  template <typename T>
  T get(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) refuse(key, "but the model needs it");
    return *std::move(value);
  }

  // A number from `least` to `most`. Without a fallback, the key must be present.
  int integer(std::string_view key, int least, int most, std::optional<int> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;

  // One of the words. Without a fallback, the key must be present.
  std::string choice(std::string_view key, std::initializer_list<std::string_view> words,
                     std::optional<std::string_view> fallback = {}) const;

  // True, false, or an integer that stands for one.
  bool flag(std::string_view key, bool fallback) const;

  // For settings that alter the mathematics: the key is absent, or has the one value that is implemented.
  void expect(std::string_view key, bool value) const;
  void expect(std::string_view key, int value) const;
  void expect(std::string_view key, const char* value) const;
  void expect_absent(std::string_view key) const;

  // Throws "FILE: KEY is VALUE, OBJECTION".
  [[noreturn]] void refuse(std::string_view key, std::string_view objection) const;

 private:
  Config(std::shared_ptr<const SortedJson> object, std::string place)
      : object_(std::move(object)), place_(std::move(place)) {}

  const SortedJson* lookup(std::string_view key) const;
  void expect_value(std::string_view key, const SortedJson& value) const;

  std::shared_ptr<const SortedJson> object_;  // Null if empty.
  std::string place_;                         // What stands before a key in a message.
};

}  // namespace headrace
