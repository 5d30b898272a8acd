// Declares the flags of the program and of its commands.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace headrace {

// A bad command line. The message names the flag.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename T>
using Choices = std::map<std::string, T, std::less<>>;

template <typename T>
std::string words_of(const Choices<T>& choices, std::string_view separator) {
  std::string words;
  for (const auto& choice : choices) words.append(words.empty() ? "" : separator).append(choice.first);
  return words;
}

template <typename T>
T choose(std::string_view setting, std::string_view word, const Choices<T>& choices) {
  if (const auto found = choices.find(word); found != choices.end()) return found->second;
  throw UsageError(
      fmt::format("{} must be one of {}, and `{}` is not supported", setting, words_of(choices, ", "), word));
}

inline constexpr int kMaxCount = 1 << 30;

// From 1 to `most`. As in vLLM, 32k is 32,000 and 32K is 32,768.
int parse_count(std::string_view flag, std::string_view text, int most = kMaxCount);

// A flag without help is hidden. After parsing, the setters of the flags that were given run in the order of their
// declaration, and may throw a UsageError. Targets must live until then.
class Flags {
 public:
  using Setter = std::function<void(const std::string&)>;

  Flags(const std::string& program, const std::string& description, const std::string& version);
  ~Flags();

  Flags& command(const std::string& name, const std::string& description);

  // Of a repeated flag the last counts. `name` may be a list, in which a name without dashes is a place.
  void value(const std::string& name, const std::string& kind, const std::string& help, Setter set);

  // Takes one or more values each time that it is given.
  void values(const std::string& name, const std::string& kind, const std::string& help,
              std::function<void(const std::vector<std::string>&)> set);

  // Takes one value each time, or several between commas. They replace those in `target`.
  void counts(const std::string& name, std::vector<int>& target, const std::string& help);

  // --x, --no-x and --x=false.
  void toggle(const std::string& name, const std::string& help, std::function<void(bool)> set);
  void toggle(const std::string& name, bool& target, const std::string& help);

  template <typename Text>
  void text(const std::string& name, Text& target, const std::string& kind, const std::string& help) {
    value(name, kind, help, [&target](const std::string& text) { target = text; });
  }

  template <typename Count>
  void count(const std::string& name, Count& target, const std::string& help, int most = kMaxCount) {
    value(name, "N", help, [name, &target, most](const std::string& text) { target = parse_count(name, text, most); });
  }

  // From `least` to `most`. T is int, uint16_t, uint64_t or double.
  template <typename T, typename Target>
  void number(const std::string& name, Target& target, T least, T most, const std::string& help) {
    value(name, "N", help, [=, &target](const std::string& text) { target = parse_number(name, text, least, most); });
  }

  // Above 0 and at most 1.
  void share(const std::string& name, double& target, const std::string& help);

  template <typename T>
  void choice(const std::string& name, T& target, const Choices<T>& choices, const std::string& help) {
    value(name, words_of(choices, "|"), help,
          [name, &target, choices](const std::string& word) { target = choose(name, word, choices); });
  }

  // Runs like a setter, whatever was given.
  void then(std::function<void()> action);

  void require(const std::string& name);
  bool given(const std::string& name) const;
  bool chosen() const;  // Of a command.
  std::string help() const;

  // For the program. Returns false if the words asked for the help or the version, which it has printed.
  bool parse(std::vector<std::string> words);

 private:
  struct State;
  explicit Flags(std::unique_ptr<State> state);

  template <typename T>
  static T parse_number(std::string_view flag, std::string_view text, T least, T most);

  std::unique_ptr<State> state_;
};

}  // namespace headrace
