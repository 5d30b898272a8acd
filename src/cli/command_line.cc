#include "cli/command_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <utility>

#include "cli/config_file.h"
#include "cli/flags.h"
#include "core/json.h"

namespace headrace {
namespace {

constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    // vLLM's short forms.
    {"-ac", "--attention-config"},
    {"-cc", "--compilation-config"},
    {"-dcp", "--decode-context-parallel-size"},
    {"-dp", "--data-parallel-size"},
    {"-ep", "--enable-expert-parallel"},
    {"-O", "--optimization-level"},
    {"-pcp", "--prefill-context-parallel-size"},
    {"-pp", "--pipeline-parallel-size"},
    {"-q", "--quantization"},
    {"-sc", "--speculative-config"},
    {"-tp", "--tensor-parallel-size"},
    // trtllm-serve's flags, and the keys of its file.
    {"--extra-llm-api-options", "--config"},
    {"--kv-cache-config.dtype", "--kv-cache-dtype"},
    {"--kv-cache-config.enable-block-reuse", "--enable-prefix-caching"},
    {"--kv-cache-config.free-gpu-memory-fraction", "--free-gpu-memory-fraction"},
    {"--kv-cache-free-gpu-memory-fraction", "--free-gpu-memory-fraction"},
    {"--max-batch-size", "--max-num-seqs"},
    {"--max-num-tokens", "--max-num-batched-tokens"},
    {"--max-seq-len", "--max-model-len"},
    {"--moe-expert-parallel-size", "--ep-size"},
    {"--pp-size", "--pipeline-parallel-size"},
    {"--tool-parser", "--tool-call-parser"},
    {"--tp-size", "--tensor-parallel-size"},
};

std::string with_dashes(std::string_view name) {
  std::string dashed(name);
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

std::optional<std::string> our_name(std::string_view name) {
  const std::string dashed = with_dashes(name);
  for (const auto& [other, ours] : kOtherNames) {
    if (other == dashed) return std::string(ours);
  }
  return std::nullopt;
}

// --flag.key=value
struct Word {
  std::string flag;
  std::string spelling;
  std::string key;
  std::optional<std::string> value;
};

// Gives nothing for a word that is no flag.
std::optional<Word> read_word(const std::string& text) {
  if (text.size() == 3 && text.starts_with("-O")) return Word{*our_name("-O"), "-O", "", text.substr(2)};
  const std::string name = text.substr(0, text.find('='));
  Word word{.spelling = our_name(name) ? name : name.substr(0, name.find('.'))};
  if (!word.spelling.starts_with("--") && !our_name(word.spelling)) return std::nullopt;
  word.flag = our_name(word.spelling).value_or(with_dashes(word.spelling));
  if (word.spelling.size() < name.size()) word.key = name.substr(word.spelling.size() + 1);
  if (name.size() < text.size()) word.value = text.substr(name.size() + 1);
  return word;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(text, separator)) parts.emplace_back(part.begin(), part.end());
  return parts;
}

}  // namespace

CommandLine::CommandLine(std::span<const std::string> typed) {
  CommandLine alone;
  alone.add_words(typed);
  const auto config = alone.last_values_.find("--config");
  if (config == alone.last_values_.end() || config->second.empty()) {
    *this = std::move(alone);
    return;
  }
  const bool names_model = typed.size() > 1 && !typed[1].starts_with('-');
  if (names_model) alone.last_values_["--model"] = typed[1];
  const size_t leading = names_model ? 2 : 1;
  add_words(typed.first(leading));
  add_config(config->second, alone);
  add_words(typed.subspan(leading));
}

void CommandLine::add_words(std::span<const std::string> typed) {
  for (size_t index = 0; index < typed.size(); ++index) {
    const std::optional<Word> word = read_word(typed[index]);
    if (!word) {
      words_.push_back(typed[index]);
      continue;
    }
    if (word->spelling != word->flag) spellings_[word->flag] = word->spelling;
    const std::string value = word->value.value_or(index + 1 < typed.size() ? typed[index + 1] : "");
    if (!word->key.empty()) {
      if (!word->value && ++index == typed.size()) throw UsageError(fmt::format("{} needs a value", typed.back()));
      add_key(word->flag, word->key, value);
      continue;
    }
    last_values_[word->flag] = value;
    // After `--x=`, the parser would take the next word for the value.
    words_.push_back(word->value && !value.empty() ? fmt::format("{}={}", word->flag, value) : word->flag);
    if (word->value && value.empty()) words_.emplace_back();
  }
}

// A list that was typed replaces the file's, and so does the model. For other flags it is enough to come later.
void CommandLine::add_config(const std::string& path, const CommandLine& typed) {
  for (const auto& [key, value] : read_config_file(path)) {
    const std::string flag = read_word("--" + key)->flag;
    if (flag == "--config") throw UsageError(fmt::format("{} must not name another --config", path));
    const bool adds_up = flag == "--model" || flag == "--served-model-name" || flag == "--api-key";
    if (adds_up && typed.last_values_.contains(flag)) continue;
    add_words(std::vector{fmt::format("--{}={}", key, value)});
  }
}

// Sets a key in the flag's value so far. `--x.key+ a,b` makes a list.
void CommandLine::add_key(const std::string& flag, std::string_view key, const std::string& value) {
  SortedJson whole = SortedJson::parse(last_values_[flag], nullptr, false);
  const bool is_list = key.ends_with('+');
  SortedJson* place = &whole;
  for (const std::string& name : split(key.substr(0, key.size() - (is_list ? 1 : 0)), '.')) {
    if (!place->is_object()) *place = SortedJson::object();
    place = &(*place)[name];
  }
  *place = is_list ? SortedJson(split(value, ',')) : SortedJson::parse(value, nullptr, false);
  if (place->is_discarded()) *place = value;
  last_values_[flag] = whole.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
  words_.push_back(fmt::format("{}={}", flag, last_values_[flag]));
}

std::string CommandLine::explain(std::string_view message) const {
  std::string text(message);
  for (const auto& [flag, spelling] : spellings_) {
    if (message.contains(flag)) text += fmt::format(" ({} was given as {})", flag, spelling);
  }
  return text;
}

}  // namespace headrace
