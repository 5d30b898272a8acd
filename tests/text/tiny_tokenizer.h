#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace headrace {

// Ids below 256 are the bytes. The others:
inline constexpr Token kA = 256;
inline constexpr Token kB = 257;
inline constexpr Token kAb = 258;
inline constexpr Token kAa = 259;
inline constexpr Token kStart = 260;  // <s>: special, and the BOS token.
inline constexpr Token kEnd = 261;    // <|end|>: a control token that is not special.
inline constexpr Token kThink = 262;  // <think>: an ordinary added token.

// A temporary checkpoint folder with a tokenizer.json of those tokens.
class TinyTokenizerFolder {
 public:
  // `patch` is merged into tokenizer.json.
  explicit TinyTokenizerFolder(std::string_view patch = "{}");
  ~TinyTokenizerFolder();
  TinyTokenizerFolder(const TinyTokenizerFolder&) = delete;
  TinyTokenizerFolder& operator=(const TinyTokenizerFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  void write(const std::string& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

std::vector<Token> byte_tokens(std::string_view text);

}  // namespace headrace
