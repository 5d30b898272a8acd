#include "text/tiny_tokenizer.h"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace headrace {

TinyTokenizerFolder::TinyTokenizerFolder(std::string_view patch) {
  std::string name = std::filesystem::temp_directory_path() / "tiny tokenizer XXXXXX";
  invariant(::mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
  path_ = name;

  auto file = nlohmann::json::parse(R"({
    "added_tokens": [{"id": 260, "content": "<s>", "special": true}, {"id": 261, "content": "<|end|>"},
                     {"id": 262, "content": "<think>"}],
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [260]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "model": {"type": "BPE", "byte_fallback": true, "vocab": {"a": 256, "b": 257, "ab": 258, "aa": 259},
              "merges": ["a b", ["a", "a"]]}})");
  for (int byte = 0; byte < 256; ++byte) file["model"]["vocab"][fmt::format("<0x{:02X}>", byte)] = byte;
  file.merge_patch(nlohmann::json::parse(patch));
  write("tokenizer.json", file.dump());
  write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "pad_token": null})");
}

TinyTokenizerFolder::~TinyTokenizerFolder() { std::filesystem::remove_all(path_); }

void TinyTokenizerFolder::write(const std::string& name, std::string_view contents) const {
  std::ofstream(path_ / name) << contents;
}

std::vector<Token> byte_tokens(std::string_view text) {
  std::vector<Token> tokens;
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

}  // namespace headrace
