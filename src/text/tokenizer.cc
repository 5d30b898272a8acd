#include "text/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "text/added_token_finder.h"
#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace headrace {

// A piece is merged whole, so this bounds the memory that encoding takes.
constexpr size_t kMaxPieceBytes = size_t{4} << 20;

// Some checkpoints leave their turn and tool markers out of the special tokens, so the spelling counts too.
bool AddedToken::is_control() const { return special || text.starts_with("<|") || text.starts_with("<｜"); }

bool AddedToken::is_tag() const { return text.starts_with('<') && text.ends_with('>'); }

struct Tokenizer::Impl {
  class Encoding;

  explicit Impl(const std::filesystem::path& folder) : spec(load_tokenizer_spec(folder)) {
    special.resize(spec.token_bytes.size());
    for (const AddedToken& token : spec.added_tokens) {
      special[static_cast<size_t>(token.id)] = token.special;
      by_spelling.emplace(token.text, &token);
      as_written.add(token.text, token);
      if (token.normalized) as_normalized.add(normalize(token.text), token);
    }
    for (const auto& [spelling, token] : spec.bpe.vocabulary)
      longest_spelling = std::max(longest_spelling, spelling.size());
  }

  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const auto& normalizer : spec.normalizers) result = normalizer(result);
    return result;
  }

  TokenizerSpec spec;
  AddedTokenFinder as_written;
  AddedTokenFinder as_normalized;
  std::map<std::string_view, const AddedToken*> by_spelling;
  std::vector<bool> special;  // By id.
  size_t longest_spelling = 1;
};

// Takes one text through the stages, each of which hands its parts on as it finds them.
class Tokenizer::Impl::Encoding {
 public:
  // `trusted` says where control tokens may start. Without a list, anywhere.
  Encoding(const Impl& tokenizer, std::optional<std::span<const size_t>> trusted, size_t most_tokens,
           std::span<const Token> guarded = {}, PassageMemory memory = {})
      : tokenizer_(tokenizer),
        spec_(tokenizer.spec),
        trusted_(trusted),
        guarded_(guarded),
        memory_(memory),
        most_tokens_(most_tokens),
        pieces_(spec_.bpe) {}

  std::vector<Token> run(std::string_view text, AddSpecialTokens add) && {
    if (!is_utf8(text)) throw UnencodableText("is not valid UTF-8");
    if (add == AddSpecialTokens::kYes) tokens_ = spec_.tokens_before;
    for (const std::string_view part : spec_.cut != nullptr ? spec_.cut(text) : std::vector{text}) {
      add_written(part, static_cast<size_t>(part.data() - text.data()));
    }
    if (add == AddSpecialTokens::kYes) tokens_.append_range(spec_.tokens_after);
    expect_more(0);
    return std::move(tokens_);
  }

 private:
  static constexpr size_t kLeastRememberedBytes = 64;

  bool needs_trust(const AddedToken& token) const {
    return trusted_ && (token.is_control() || std::ranges::contains(guarded_, token.id));
  }

  void add_written(std::string_view part, size_t base) {
    const auto accept = [&](const AddedToken& token, size_t offset) {
      return needs_trust(token) ? std::ranges::binary_search(*trusted_, base + offset) : !token.normalized;
    };
    tokenizer_.as_written.split(part, accept, [&](std::string_view plain, std::optional<Token> token) {
      if (!plain.empty()) add_normalized(tokenizer_.normalize(plain), base == 0 && plain.data() == part.data());
      if (token) add_token(*token);
    });
  }

  void add_normalized(std::string_view text, bool starts_text) {
    const auto accept = [&](const AddedToken& token, size_t) { return !needs_trust(token); };
    tokenizer_.as_normalized.split(text, accept, [&](std::string_view plain, std::optional<Token> token) {
      if (!plain.empty()) add_ordinary(plain, starts_text && plain.data() == text.data());
      if (token) add_token(*token);
    });
  }

  void add_ordinary(std::string_view text, bool starts_text) {
    if (!spec_.mark_spaces) return add_passage(text);
    add_passage(spec_.mark_spaces(text, starts_text));
  }

  void add_passage(std::string_view text) {
    if (memory_.cache == nullptr || text.size() < kLeastRememberedBytes) return add_split(text, spec_.splitters);
    if (memory_.cache->recall(memory_.salt, text, tokens_)) return expect_more(0);
    const size_t first = tokens_.size();
    add_split(text, spec_.splitters);
    memory_.cache->remember(memory_.salt, text, std::span(tokens_).subspan(first));
  }

  void add_split(std::string_view text, std::span<const Splitter> splitters) {
    if (splitters.empty()) return add_piece(text);
    splitters.front().split(text,
                            [this, &splitters](std::string_view piece) { add_split(piece, splitters.subspan(1)); });
  }

  void add_piece(std::string_view piece) {
    expect_more(piece.size() / tokenizer_.longest_spelling);
    if (piece.size() > kMaxPieceBytes) {
      throw UnencodableText(
          fmt::format("has a stretch of {} bytes that the tokenizer does not split, and the limit is {}", piece.size(),
                      kMaxPieceBytes));
    }
    pieces_.encode(piece, tokens_);
  }

  void add_token(Token token) {
    expect_more(1);
    tokens_.push_back(token);
  }

  void expect_more(size_t count) const {
    if (tokens_.size() + count > most_tokens_) throw TooManyTokens();
  }

  const Impl& tokenizer_;
  const TokenizerSpec& spec_;
  std::optional<std::span<const size_t>> trusted_;
  std::span<const Token> guarded_;
  PassageMemory memory_;
  size_t most_tokens_;
  PieceEncoder pieces_;
  std::vector<Token> tokens_;
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) : impl_(std::make_unique<const Impl>(folder)) {}
Tokenizer::~Tokenizer() = default;
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;

std::vector<Token> Tokenizer::encode(std::string_view text, AddSpecialTokens add, size_t most_tokens) const {
  return Impl::Encoding(*impl_, std::nullopt, most_tokens).run(text, add);
}

std::vector<Token> Tokenizer::encode_trusting(std::string_view text, std::span<const size_t> trusted,
                                              AddSpecialTokens add, size_t most_tokens, std::span<const Token> guarded,
                                              PassageMemory memory) const {
  return Impl::Encoding(*impl_, trusted, most_tokens, guarded, memory).run(text, add);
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

const AddedToken* Tokenizer::find_added(std::string_view spelling) const {
  const auto found = impl_->by_spelling.find(spelling);
  return found != impl_->by_spelling.end() ? found->second : nullptr;
}

std::span<const NamedToken> Tokenizer::named_tokens() const { return impl_->spec.named_tokens; }

std::optional<Token> Tokenizer::named(std::string_view role) const {
  const auto tokens = named_tokens();
  const auto found = std::ranges::find(tokens, role, &NamedToken::role);
  return found == tokens.end() ? std::nullopt : std::optional(found->id);
}

bool Tokenizer::drops_leading_space() const { return impl_->spec.drops_leading_space; }

}  // namespace headrace
