// Brings the many ways in which vLLM and trtllm-serve spell a flag to one.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

// Underscores become dashes, other names of a flag become ours, dotted keys become one JSON value, and the settings in
// the file of --config go before those that were typed.
class CommandLine {
 public:
  // Takes the words after the program's name. Throws a UsageError.
  explicit CommandLine(std::span<const std::string> typed);

  const std::vector<std::string>& words() const { return words_; }

  // Adds how the user spelled the flags that the message names.
  std::string explain(std::string_view message) const;

 private:
  void add_words(std::span<const std::string> typed);
  void add_config(const std::string& path, const CommandLine& typed);
  void add_key(const std::string& flag, std::string_view key, const std::string& value);

  CommandLine() = default;

  std::vector<std::string> words_;
  std::map<std::string, std::string> last_values_;  // Of every flag. A switch has the word after it.
  std::map<std::string, std::string> spellings_;    // Where they differ from ours.
};

}  // namespace headrace
