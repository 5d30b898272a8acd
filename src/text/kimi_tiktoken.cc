// Kimi's tiktoken.model. The file holds only ranks; the rest is what the checkpoint's tokenizer class does in Python.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/error.h"
#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace headrace {
namespace {

constexpr Token kControlIds = 256;
constexpr size_t kCharactersPerPart = 400'000;
constexpr size_t kCharactersPerRun = 25'000;

constexpr auto kAsciiSpaces = [] {
  std::array<bool, 0x80> spaces{};
  for (const uint8_t byte : std::string_view(" \t\n\v\f\r\x1C\x1D\x1E\x1F")) spaces[byte] = true;
  return spaces;
}();

// Kimi intersects "letters and marks, less one case" with "not Han". Here each class lists what it leaves out.
std::string split_pattern() {
  return fmt::format(R"(\p{{Han}}+|{lead}?{upper}*{lower}+{suffix}?|{lead}?{upper}+{lower}*{suffix}?|\p{{N}}{{1,3}})"
                     R"(| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     fmt::arg("lead", R"([^\r\n\p{L}\p{N}])"),
                     fmt::arg("upper", R"([^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                     fmt::arg("lower", R"([^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                     fmt::arg("suffix", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"));
}

// What `str.isspace` says of the first character, and that character's size. All of a long prompt passes through here.
std::pair<bool, size_t> starts_with_space(std::string_view text) {
  const auto byte = static_cast<uint8_t>(text.front());
  if (byte < 0x80) return {kAsciiSpaces[byte], 1};
  const auto [code, size] = first_character(text);
  return {is_whitespace(code), size};
}

// The reference cuts at fixed intervals, and within a long run of whitespace or of anything else. The cuts change ids.
std::vector<std::string_view> cut_long_text(std::string_view text) {
  if (text.size() <= kCharactersPerRun) return {text};
  std::vector<std::string_view> parts;
  size_t done = 0;
  size_t run = 0;
  bool run_is_space = false;
  for (size_t at = 0, count = 0; at < text.size(); ++count, ++run) {
    const auto [is_space, size] = starts_with_space(text.substr(at));
    run *= static_cast<size_t>(is_space == std::exchange(run_is_space, is_space));  // A branch would often be missed.
    if (run == kCharactersPerRun || count == kCharactersPerPart) {
      count %= kCharactersPerPart;
      parts.push_back(text.substr(done, at - done));
      done = at;
      run = 0;
    }
    at += size;
  }
  parts.push_back(text.substr(done));
  return parts;
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    bits = bits << 6 | static_cast<uint32_t>(value);
    count += 6;
    if (count >= 8) {
      count -= 8;
      bytes += static_cast<char>(bits >> count);
    }
  }
  return bytes;
}

void read_ranks(std::string_view file, TokenizerSpec& spec) {
  spec.bpe.vocabulary.reserve(static_cast<size_t>(std::ranges::count(file, '\n')));
  for (Token rank = 0; file.find_first_not_of("\r\n") != std::string_view::npos; ++rank) {
    std::string_view line = file.substr(0, file.find('\n'));
    file.remove_prefix(std::min(line.size() + 1, file.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);

    const size_t space = line.find(' ');
    const std::optional<std::string> bytes = from_base64(line.substr(0, space));
    if (!bytes || space == std::string_view::npos || line.substr(space + 1) != std::to_string(rank)) {
      throw SetupError(fmt::format("line {} should hold a token in base64, a space and the rank {}", rank + 1, rank));
    }
    spec.bpe.vocabulary.emplace(*bytes, rank);
    spec.set_bytes(rank, *bytes);
  }
  for (size_t byte = 0; byte < spec.bpe.byte_tokens.size(); ++byte) {
    spec.bpe.byte_tokens[byte] = spec.bpe.find(std::string(1, static_cast<char>(byte)));
    if (!spec.bpe.byte_tokens[byte]) throw SetupError(fmt::format("the byte 0x{:02X} has no token", byte));
  }
}

}  // namespace

TokenizerSpec read_kimi_tiktoken(std::string_view file, std::vector<AddedToken> named_controls) {
  TokenizerSpec spec;
  spec.cut = cut_long_text;
  spec.splitters.emplace_back(split_pattern());
  spec.bpe.takes_whole_pieces = true;
  read_ranks(file, spec);

  const auto ranks = static_cast<Token>(spec.token_bytes.size());
  for (const AddedToken& token : named_controls) {
    if (token.id < ranks || token.id >= ranks + kControlIds) {
      throw SetupError(fmt::format("it has {} ranks, which does not fit the id {} of {} in tokenizer_config.json",
                                   ranks, token.id, token.text));
    }
  }
  spec.added_tokens = std::move(named_controls);
  for (Token id = ranks; id < ranks + kControlIds; ++id) {
    if (std::ranges::contains(spec.added_tokens, id, &AddedToken::id)) continue;
    spec.added_tokens.push_back({.id = id, .text = fmt::format("<|reserved_token_{}|>", id)});
  }
  return spec;
}

}  // namespace headrace
