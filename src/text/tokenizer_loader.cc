// Chooses a folder's tokenizer format, and adds what tokenizer_config.json says.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/mapped_file.h"
#include "text/tokenizer_spec.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr Token kMaxVocabulary = 1 << 22;

// Runs `read`, and puts the file's name before its complaints.
template <typename Read>
auto reading(const fs::path& file, const Read& read) {
  try {
    return read();
  } catch (const SortedJson::exception& error) {
    throw SetupError(fmt::format("{} is not laid out as expected: {}", file.string(), error.what()));
  } catch (const SetupError& error) {
    throw SetupError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

SortedJson read_optional(const fs::path& file) {
  return fs::exists(file) ? read_json_file(file) : SortedJson::object();
}

std::vector<AddedToken> configured_tokens(const SortedJson& config) {
  std::vector<AddedToken> tokens;
  const SortedJson entries = config.value("added_tokens_decoder", SortedJson::object());
  for (const auto& [key, entry] : entries.get_ref<const SortedJson::object_t&>()) {
    Token id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      throw SetupError(fmt::format("\"{}\" in added_tokens_decoder is not a token id", key));
    }
    tokens.push_back(read_added_token(id, entry));
  }
  return tokens;
}

TokenizerSpec read_vocabulary(const fs::path& folder, const std::vector<AddedToken>& configured) {
  if (const fs::path path = folder / "tiktoken.model"; fs::exists(path)) {
    const MappedFile file(path);
    return reading(path, [&] { return read_kimi_tiktoken(file.text(), configured); });
  }
  const fs::path path = folder / "tokenizer.json";
  if (!fs::exists(path)) {
    throw SetupError(fmt::format(
        "{} has neither tokenizer.json nor tiktoken.model; add one, or pass --skip-tokenizer-init and send token ids",
        folder.string()));
  }
  const SortedJson file = read_json_file(path);
  TokenizerSpec spec = reading(path, [&] { return read_tokenizer_json(file); });
  for (const AddedToken& token : configured) {
    if (!std::ranges::contains(spec.added_tokens, token.id, &AddedToken::id)) spec.added_tokens.push_back(token);
  }
  return spec;
}

// A role makes its token an added and special one, as in transformers.
void name_token(const std::string& role, const std::string& text, TokenizerSpec& spec) {
  auto added = std::ranges::find(spec.added_tokens, text, &AddedToken::text);
  if (added == spec.added_tokens.end()) {
    const std::optional<Token> id = spec.bpe.find(text);
    if (!id) return;
    added = spec.added_tokens.insert(added, {.id = *id, .text = text});
  }
  added->special = true;
  spec.named_tokens.push_back({role, text, added->id});
}

void name_tokens(const SortedJson& config, TokenizerSpec& spec) {
  for (const char* role :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    const SortedJson value = config.value(role, SortedJson());
    const bool is_named = std::ranges::contains(spec.named_tokens, role, &NamedToken::role);
    if (value.is_null() || is_named) continue;
    name_token(role, (value.is_object() ? value.at("content") : value).get<std::string>(), spec);
  }
}

void check_id(Token id, Token end) {
  if (id < 0 || id >= end) throw SetupError(fmt::format("the token id {} is not between 0 and {}", id, end - 1));
}

}  // namespace

void TokenizerSpec::set_bytes(Token id, std::string bytes) {
  check_id(id, kMaxVocabulary);
  const auto index = static_cast<size_t>(id);
  if (index >= token_bytes.size()) token_bytes.resize(index + 1);
  token_bytes[index] = std::move(bytes);
}

TokenizerSpec load_tokenizer_spec(const fs::path& folder) {
  const fs::path config_path = folder / "tokenizer_config.json";
  const SortedJson config = read_optional(config_path);
  TokenizerSpec spec = read_vocabulary(folder, reading(config_path, [&] { return configured_tokens(config); }));
  reading(config_path, [&] { name_tokens(config, spec); });

  const fs::path older_path = folder / "special_tokens_map.json";
  const SortedJson older = read_optional(older_path);
  reading(older_path, [&] { name_tokens(older, spec); });

  reading(folder / "tokenizer.json", [&] {
    for (const AddedToken& token : spec.added_tokens) spec.set_bytes(token.id, token.text);
    for (const Token id : spec.tokens_before) check_id(id, static_cast<Token>(spec.token_bytes.size()));
    for (const Token id : spec.tokens_after) check_id(id, static_cast<Token>(spec.token_bytes.size()));
  });
  return spec;
}

}  // namespace headrace
