#include "text/tokenizer.h"

#include <algorithm>

#include "core/error.h"
#include "text/added_token_finder.h"
#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace headrace {

// Some checkpoints leave their turn and tool markers out of the special tokens, so the spelling counts too.
bool AddedToken::is_control() const { return special || text.starts_with("<|") || text.starts_with("<｜"); }

struct Tokenizer::Impl {
  // Where control tokens may start. Without a list, anywhere.
  using Trusted = std::optional<std::span<const size_t>>;

  explicit Impl(const std::filesystem::path& folder) : spec(load_tokenizer_spec(folder)) {
    special.resize(spec.token_bytes.size());
    for (const AddedToken& token : spec.added_tokens) {
      special[static_cast<size_t>(token.id)] = token.special;
      as_written.add(token.text, token);
      if (token.normalized) as_normalized.add(normalize(token.text), token);
    }
  }

  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const auto& normalizer : spec.normalizers) result = normalizer(result);
    return result;
  }

  std::vector<Token> encode(std::string_view text, Trusted trusted, AddSpecialTokens add) const {
    if (!is_utf8(text)) throw RequestError("prompt", "the text is not valid UTF-8");
    std::vector<Token> tokens;
    if (add == AddSpecialTokens::kYes) tokens = spec.tokens_before;
    for (const std::string_view part : spec.cut != nullptr ? spec.cut(text) : std::vector{text}) {
      const auto base = static_cast<size_t>(part.data() - text.data());
      const auto accept = [&](const AddedToken& token, size_t offset) {
        return trusted && token.is_control() ? std::ranges::binary_search(*trusted, base + offset) : !token.normalized;
      };
      for (const auto& [plain, token] : as_written.split(part, accept)) {
        if (!plain.empty()) encode_normalized(normalize(plain), plain.data() == text.data(), !trusted, tokens);
        if (token) tokens.push_back(*token);
      }
    }
    if (add == AddSpecialTokens::kYes) tokens.insert(tokens.end(), spec.tokens_after.begin(), spec.tokens_after.end());
    return tokens;
  }

  void encode_normalized(std::string_view text, bool starts_text, bool with_controls,
                         std::vector<Token>& tokens) const {
    const auto accept = [&](const AddedToken& token, size_t) { return with_controls || !token.is_control(); };
    for (const auto& [plain, token] : as_normalized.split(text, accept)) {
      if (!plain.empty()) encode_ordinary(plain, starts_text && plain.data() == text.data(), tokens);
      if (token) tokens.push_back(*token);
    }
  }

  void encode_ordinary(std::string_view text, bool starts_text, std::vector<Token>& tokens) const {
    const std::string marked = spec.mark_spaces ? spec.mark_spaces(text, starts_text) : std::string();
    std::vector<std::string_view> pieces{spec.mark_spaces ? marked : text};
    for (const Splitter& splitter : spec.splitters) pieces = splitter.split(pieces);
    spec.bpe.encode(pieces, tokens);
  }

  TokenizerSpec spec;
  AddedTokenFinder as_written;
  AddedTokenFinder as_normalized;
  std::vector<bool> special;  // By id.
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) : impl_(std::make_unique<const Impl>(folder)) {}
Tokenizer::~Tokenizer() = default;
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;

std::vector<Token> Tokenizer::encode(std::string_view text, AddSpecialTokens add) const {
  return impl_->encode(text, std::nullopt, add);
}

std::vector<Token> Tokenizer::encode_trusting(std::string_view text, std::span<const size_t> trusted,
                                              AddSpecialTokens add) const {
  return impl_->encode(text, trusted, add);
}

Token Tokenizer::size() const { return static_cast<Token>(impl_->spec.token_bytes.size()); }

std::string_view Tokenizer::bytes(Token token) const {
  if (token < 0 || token >= size()) return {};
  return impl_->spec.token_bytes[static_cast<size_t>(token)];
}

bool Tokenizer::is_special(Token token) const {
  return token >= 0 && token < size() && impl_->special[static_cast<size_t>(token)];
}

std::span<const AddedToken> Tokenizer::added_tokens() const { return impl_->spec.added_tokens; }

std::span<const NamedToken> Tokenizer::named_tokens() const { return impl_->spec.named_tokens; }

std::optional<Token> Tokenizer::named(std::string_view role) const {
  const auto tokens = named_tokens();
  const auto found = std::ranges::find(tokens, role, &NamedToken::role);
  return found == tokens.end() ? std::nullopt : std::optional(found->id);
}

bool Tokenizer::drops_leading_space() const { return impl_->spec.drops_leading_space; }

}  // namespace headrace
