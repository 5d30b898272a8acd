// Text to token ids and token ids to bytes, id for id with the checkpoint's own tokenizer.
#pragma once

#include <cstddef>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "text/passage_cache.h"

namespace headrace {

// A token that is found by its spelling before the rest of the text is split.
struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;      // Left out of the output under `skip_special_tokens`.
  bool strip_left = false;   // Swallows the whitespace before it.
  bool strip_right = false;  // Swallows the whitespace after it.
  bool normalized = false;   // Looked for in the normalised text, after the other added tokens.

  // Whether it gives a conversation its structure, so that only a chat template may write it.
  bool is_control() const;

  // Whether it is spelled like <think>. Such a token is structure too if the chat template writes it.
  bool is_tag() const;
};

// A token to which tokenizer_config.json gives a role.
struct NamedToken {
  std::string role;  // "bos_token", "eos_token", "pad_token", "unk_token", ...
  std::string text;
  Token id = 0;
};

// Whether to put the tokenizer's own tokens, such as BOS, around the text: the API's `add_special_tokens`.
enum class AddSpecialTokens : bool { kNo, kYes };

inline constexpr size_t kAnyTokenCount = std::numeric_limits<size_t>::max();

// The message says what is wrong, as the rest of a sentence whose subject is the text.
class UnencodableText : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The text has more tokens than the caller can use.
class TooManyTokens : public std::exception {};

// Immutable, so any number of threads may use one at once.
class Tokenizer {
 public:
  // Reads tiktoken.model or tokenizer.json, and tokenizer_config.json, from a checkpoint's folder.
  // Throws a SetupError that names the file, and the component if it is one that we do not implement.
  explicit Tokenizer(const std::filesystem::path& folder);
  ~Tokenizer();
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;

  // The spelling of any added token becomes that token. Throws UnencodableText, or TooManyTokens as soon as there are
  // sure to be more than `most_tokens`.
  std::vector<Token> encode(std::string_view text, AddSpecialTokens add, size_t most_tokens = kAnyTokenCount) const;

  // A control token, or one of `guarded`, is recognised only at the ascending byte offsets `trusted`; elsewhere its
  // spelling is text.
  std::vector<Token> encode_trusting(std::string_view text, std::span<const size_t> trusted, AddSpecialTokens add,
                                     size_t most_tokens = kAnyTokenCount, std::span<const Token> guarded = {},
                                     PassageMemory memory = {}) const;

  // One past the largest id. A model's embedding often has more rows.
  Token size() const;

  // What the token stands for, which may be part of a character. Empty for an id that has no token.
  std::string_view bytes(Token token) const;

  bool is_special(Token token) const;
  std::span<const AddedToken> added_tokens() const;
  const AddedToken* find_added(std::string_view spelling) const;  // May be null.
  std::span<const NamedToken> named_tokens() const;

  // The id for a role such as "eos_token". Generation also stops on the ids that the model's own configs list.
  std::optional<Token> named(std::string_view role) const;

  // Whether encoding puts a space before the text, which decoding from the start must drop.
  bool drops_leading_space() const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace headrace
