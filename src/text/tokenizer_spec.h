// What a tokenizer's files say, whatever their format. The fields are in the order in which encoding uses them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/bpe.h"
#include "text/splitter.h"
#include "text/tokenizer.h"

namespace headrace {

struct TokenizerSpec {
  // Cuts the text into parts that are encoded alone. May be null.
  std::vector<std::string_view> (*cut)(std::string_view text) = nullptr;
  std::vector<AddedToken> added_tokens;
  std::vector<std::function<std::string(std::string_view text)>> normalizers;
  // Rewrites the spaces of each stretch between added tokens. May be empty.
  std::function<std::string(std::string_view text, bool starts_text)> mark_spaces;
  std::vector<Splitter> splitters;
  Bpe bpe;
  std::vector<Token> tokens_before;
  std::vector<Token> tokens_after;

  std::vector<std::string> token_bytes;  // By id.
  std::vector<NamedToken> named_tokens;
  bool drops_leading_space = false;

  // Throws a SetupError if no vocabulary could have such an id.
  void set_bytes(Token id, std::string bytes);
};

// Throws a SetupError that names the file at fault.
TokenizerSpec load_tokenizer_spec(const std::filesystem::path& folder);

// Reads one entry of tokenizer.json's `added_tokens` or tokenizer_config.json's `added_tokens_decoder`.
AddedToken read_added_token(Token id, const SortedJson& entry);

// These throw a SetupError or a JSON exception, which the caller prefixes with the file's name.
TokenizerSpec read_tokenizer_json(const SortedJson& file);
TokenizerSpec read_kimi_tiktoken(std::string_view file, std::vector<AddedToken> named_controls);

}  // namespace headrace
