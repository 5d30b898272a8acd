// The components of Hugging Face's tokenizer.json that byte-level and SentencePiece-style BPE models use.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace headrace {
namespace {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse(std::string_view stage, const SortedJson& component) {
  throw SetupError(fmt::format("the {} {:.300} is not supported", stage, component.dump()));
}

std::string text_at(const SortedJson& object, const char* key) { return object.at(key).get<std::string>(); }

bool is_set(const SortedJson& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

// A stage is absent, one component, or a Sequence that lists its components under `list`.
std::vector<SortedJson> components(const SortedJson& file, const char* stage, const char* list) {
  if (!is_set(file, stage)) return {};
  if (file[stage].at("type") != "Sequence") return std::vector<SortedJson>(1, file[stage]);
  return file[stage].at(list).get<std::vector<SortedJson>>();
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

// The fixed string that a Replace component looks for, or nothing for any other component.
std::string replaced_string(const SortedJson& component) {
  return component.at("type") == "Replace" ? component.at("pattern").value("String", "") : "";
}

void add_normalizer(const SortedJson& component, TokenizerSpec& spec) {
  if (component.at("type") == "NFC") {
    spec.normalizers.emplace_back(to_nfc);
  } else if (component.at("type") == "Prepend") {
    spec.normalizers.emplace_back(
        [prefix = text_at(component, "prepend")](std::string_view text) { return prefix + std::string(text); });
  } else if (const std::string from = replaced_string(component); !from.empty()) {
    spec.normalizers.emplace_back(
        [from, to = text_at(component, "content")](std::string_view text) { return replace_all(text, from, to); });
  } else {
    refuse("normalizer", component);
  }
}

// Writes `mark` for every space, and before the text as `scheme` says: "always", "first" or "never".
void set_space_mark(const std::string& mark, const std::string& scheme, TokenizerSpec& spec) {
  spec.mark_spaces = [mark, scheme](std::string_view text, bool starts_text) {
    const std::string marked = replace_all(text, " ", mark);
    const bool prepend = scheme == "always" || (scheme == "first" && starts_text);
    return prepend && !marked.starts_with(mark) ? mark + marked : marked;
  };
}

void add_pre_tokenizer(const SortedJson& component, TokenizerSpec& spec) {
  const std::string type = text_at(component, "type");
  const bool is_first = spec.splitters.empty() && !spec.mark_spaces;
  if (type == "Split" && component.at("behavior") == "Isolated" && component.at("pattern").contains("Regex")) {
    spec.splitters.emplace_back(text_at(component["pattern"], "Regex"));
  } else if (type == "Digits") {
    spec.splitters.emplace_back(component.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
  } else if (type == "ByteLevel" && (is_first || !component.value("add_prefix_space", true))) {
    if (component.value("add_prefix_space", true)) set_space_mark(" ", "always", spec);
    if (component.value("use_regex", true)) spec.splitters.emplace_back(kGpt2Pattern);
  } else if (type == "Metaspace" && is_first && component.at("replacement") == "▁") {
    const char* older_scheme = component.value("add_prefix_space", true) ? "always" : "never";
    set_space_mark("▁", component.value("prepend_scheme", older_scheme), spec);
    if (component.value("split", true)) spec.splitters.emplace_back("▁[^▁]*");
  } else {
    refuse("pre-tokenizer", component);
  }
}

// Returns whether the vocabulary is byte-level. Its bytes are mapped last, so no step may follow that one.
bool add_pre_tokenizers(const SortedJson& file, TokenizerSpec& spec) {
  bool byte_level = false;
  for (const SortedJson& component : components(file, "pre_tokenizer", "pretokenizers")) {
    if (byte_level) refuse("pre-tokenizer after ByteLevel", component);
    add_pre_tokenizer(component, spec);
    byte_level = component["type"] == "ByteLevel";
  }
  return byte_level;
}

void add_post_processor(const SortedJson& component, TokenizerSpec& spec) {
  if (component.at("type") == "ByteLevel") return;  // It only moves offsets.
  if (component.at("type") != "TemplateProcessing") refuse("post-processor", component);
  std::vector<Token>* side = &spec.tokens_before;
  for (const SortedJson& item : component.at("single")) {
    if (item.contains("Sequence")) {
      side = &spec.tokens_after;
    } else {
      const SortedJson& ids = component.at("special_tokens").at(text_at(item.at("SpecialToken"), "id")).at("ids");
      for (const SortedJson& id : ids) side->push_back(id.get<Token>());
    }
  }
}

// A token's bytes follow from the kind of vocabulary, so the decoder only has to be that kind's usual one.
void check_decoder(const SortedJson& component, bool byte_level, TokenizerSpec& spec) {
  const std::string type = text_at(component, "type");
  if (byte_level) {
    if (type != "ByteLevel") refuse("decoder", component);
  } else if (type == "Strip" && component.at("content") == " " && component.at("start") == 1 &&
             component.at("stop") == 0) {
    spec.drops_leading_space = true;
  } else if (type != "ByteFallback" && type != "Fuse" &&
             (replaced_string(component) != "▁" || component.at("content") != " ")) {
    refuse("decoder", component);
  }
}

// A byte-level vocabulary writes printable bytes as themselves, and the 68 others, in order, from U+0100 on.
std::optional<std::string> from_byte_level(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto [code, size] = first_character(spelling);
    spelling.remove_prefix(size);
    if ((code > 0x20 && code < 0x7F) || (code > 0xA0 && code <= 0xFF && code != 0xAD)) {
      bytes += static_cast<char>(code);
    } else if (code >= 0x100 && code <= 0x120) {
      bytes += static_cast<char>(code - 0x100);
    } else if (code > 0x120 && code < 0x143) {
      bytes += static_cast<char>(code - 0x121 + 0x7F);
    } else if (code == 0x143) {
      bytes += '\xAD';
    } else {
      return std::nullopt;
    }
  }
  return bytes;
}

void check_model(const SortedJson& model, bool byte_level) {
  if (model.value("type", "BPE") != "BPE") refuse("model", model["type"]);
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(model, key) && model[key] != "" && model[key] != 0) refuse(fmt::format("BPE {}", key), model[key]);
  }
  if (!byte_level && !model.value("byte_fallback", false)) {
    throw SetupError("a BPE model with neither a ByteLevel pre-tokenizer nor byte_fallback is not supported");
  }
}

// Older files write a merge as one string, with a space between its halves.
std::pair<std::string_view, std::string_view> halves(const SortedJson& merge) {
  if (merge.is_array()) return {merge.at(0).get_ref<const std::string&>(), merge.at(1).get_ref<const std::string&>()};
  const std::string_view text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  if (space == std::string_view::npos) refuse("merge", merge);
  return {text.substr(0, space), text.substr(space + 1)};
}

// Takes `bpe.vocabulary` in the file's own spelling.
void read_merges(const SortedJson& merges, const std::set<Token>& controls, Bpe& bpe) {
  auto& table = bpe.merges.emplace();
  table.reserve(merges.size());
  int32_t rank = 0;
  for (const SortedJson& merge : merges) {
    const auto [left_text, right_text] = halves(merge);
    const auto left = bpe.find(left_text);
    const auto right = bpe.find(right_text);
    const auto result = bpe.find(std::string(left_text).append(right_text));
    if (!left || !right || !result) {
      throw SetupError(fmt::format("the merge {} uses a token that is not in the vocabulary", merge.dump()));
    }
    if (!controls.contains(*result)) table[{*left, *right}] = {rank++, *result};
  }
}

// Respells the vocabulary in bytes, so that encoding need not map the text.
void use_byte_level_spelling(TokenizerSpec& spec) {
  const auto written = std::exchange(spec.bpe.vocabulary, {});
  spec.bpe.vocabulary.reserve(written.size());
  for (const auto& [spelling, id] : written) {
    const std::optional<std::string> bytes = from_byte_level(spelling);
    spec.set_bytes(id, bytes.value_or(spelling));
    if (!bytes) continue;
    if (bytes->size() == 1) spec.bpe.byte_tokens[static_cast<uint8_t>(bytes->front())] = id;
    spec.bpe.vocabulary.emplace(*bytes, id);
  }
}

void use_sentencepiece_spelling(TokenizerSpec& spec) {
  spec.bpe.starts_from_characters = true;
  for (const auto& [spelling, id] : spec.bpe.vocabulary) spec.set_bytes(id, replace_all(spelling, "▁", " "));
  for (size_t byte = 0; byte < spec.bpe.byte_tokens.size(); ++byte) {
    const auto id = spec.bpe.byte_tokens[byte] = spec.bpe.find(fmt::format("<0x{:02X}>", byte));
    if (id) spec.set_bytes(*id, std::string(1, static_cast<char>(byte)));
  }
}

void read_model(const SortedJson& model, bool byte_level, TokenizerSpec& spec) {
  check_model(model, byte_level);
  Bpe& bpe = spec.bpe;
  bpe.takes_whole_pieces = model.value("ignore_merges", false);
  const auto& vocabulary = model.at("vocab").get_ref<const SortedJson::object_t&>();
  bpe.vocabulary.reserve(vocabulary.size());
  for (const auto& [spelling, id] : vocabulary) bpe.vocabulary.emplace(spelling, id.get<Token>());

  // Ordinary text must never reach a control token, even one that the vocabulary also lists.
  std::set<Token> controls;
  for (const AddedToken& token : spec.added_tokens) {
    if (token.is_control()) controls.insert(token.id);
  }
  read_merges(model.at("merges"), controls, bpe);
  byte_level ? use_byte_level_spelling(spec) : use_sentencepiece_spelling(spec);
  erase_if(bpe.vocabulary, [&](const auto& entry) { return controls.contains(entry.second); });

  if (is_set(model, "unk_token") && std::ranges::contains(bpe.byte_tokens, std::optional<Token>())) {
    throw SetupError("a vocabulary that needs its unk_token for some bytes is not supported");
  }
}

}  // namespace

AddedToken read_added_token(Token id, const SortedJson& entry) {
  if (entry.value("single_word", false)) refuse("single_word token", entry.at("content"));
  return {.id = id,
          .text = text_at(entry, "content"),
          .special = entry.value("special", false),
          .strip_left = entry.value("lstrip", false),
          .strip_right = entry.value("rstrip", false),
          .normalized = entry.value("normalized", false)};
}

TokenizerSpec read_tokenizer_json(const SortedJson& file) {
  TokenizerSpec spec;
  for (const SortedJson& entry : file.value("added_tokens", SortedJson::array())) {
    spec.added_tokens.push_back(read_added_token(entry.at("id").get<Token>(), entry));
  }
  for (const SortedJson& step : components(file, "normalizer", "normalizers")) add_normalizer(step, spec);
  const bool byte_level = add_pre_tokenizers(file, spec);
  read_model(file.at("model"), byte_level, spec);
  for (const SortedJson& step : components(file, "post_processor", "processors")) add_post_processor(step, spec);
  for (const SortedJson& step : components(file, "decoder", "decoders")) check_decoder(step, byte_level, spec);
  return spec;
}

}  // namespace headrace
