#include "text/bpe.h"

#include <queue>
#include <tuple>

#include "text/unicode.h"

namespace headrace {

class PieceEncoder::Merger {
 public:
  explicit Merger(const Bpe& bpe) : bpe_(bpe) {}

  void encode(std::string_view piece, std::vector<Token>& tokens) {
    if (const auto whole = bpe_.takes_whole_pieces ? bpe_.find(piece) : std::nullopt) return tokens.push_back(*whole);
    piece_ = piece;
    split_into_units();
    for (int32_t left = 0; left < count(); ++left) propose(left);
    while (!candidates_.empty()) {
      const Candidate best = candidates_.top();
      candidates_.pop();
      if (is_current(best)) join(best);
    }
    for (int32_t at = 0; at < count(); at = symbol(at).next) tokens.push_back(symbol(at).token);
  }

 private:
  // A node of a linked list over the piece's bytes. One that was joined to its left neighbour has no size.
  struct Symbol {
    Token token;
    int32_t previous;
    int32_t next;
    uint32_t start;
    uint32_t size;
  };

  struct Candidate {
    Bpe::Merge merge;
    int32_t left;
    uint32_t size;  // Of both symbols when proposed. Symbols only grow, so it tells whether either has changed.

    bool operator>(const Candidate& other) const {
      return std::tie(merge.rank, left) > std::tie(other.merge.rank, other.left);
    }
  };

  int32_t count() const { return static_cast<int32_t>(symbols_.size()); }
  Symbol& symbol(int32_t index) { return symbols_[static_cast<size_t>(index)]; }

  void add_unit(Token token, size_t start, size_t size) {
    symbols_.push_back({token, count() - 1, count() + 1, static_cast<uint32_t>(start), static_cast<uint32_t>(size)});
  }

  void split_into_units() {
    symbols_.clear();
    for (size_t at = 0; at < piece_.size();) {
      const size_t size = bpe_.starts_from_characters ? first_character(piece_.substr(at)).size : 1;
      if (const auto whole = bpe_.starts_from_characters ? bpe_.find(piece_.substr(at, size)) : std::nullopt) {
        add_unit(*whole, at, size);
      } else {
        for (size_t byte = at; byte < at + size; ++byte) {
          if (const auto token = bpe_.byte_tokens[static_cast<uint8_t>(piece_[byte])]) add_unit(*token, byte, 1);
        }
      }
      at += size;
    }
  }

  std::optional<Bpe::Merge> find_merge(const Symbol& left, const Symbol& right) const {
    if (bpe_.merges) {
      const auto found = bpe_.merges->find({left.token, right.token});
      return found == bpe_.merges->end() ? std::nullopt : std::optional(found->second);
    }
    const auto joined = bpe_.find(piece_.substr(left.start, left.size + right.size));
    return joined ? std::optional(Bpe::Merge{*joined, *joined}) : std::nullopt;
  }

  void propose(int32_t left) {
    if (left < 0 || symbol(left).next == count()) return;
    const Symbol& right = symbol(symbol(left).next);
    if (const auto merge = find_merge(symbol(left), right)) {
      candidates_.push({*merge, left, symbol(left).size + right.size});
    }
  }

  bool is_current(const Candidate& candidate) {
    const Symbol& left = symbol(candidate.left);
    return left.size > 0 && left.next < count() && left.size + symbol(left.next).size == candidate.size;
  }

  void join(const Candidate& candidate) {
    Symbol& left = symbol(candidate.left);
    Symbol& right = symbol(left.next);
    left.token = candidate.merge.result;
    left.size += std::exchange(right.size, 0);
    left.next = right.next;
    if (left.next < count()) symbol(left.next).previous = candidate.left;
    propose(left.previous);
    propose(candidate.left);
  }

  const Bpe& bpe_;
  std::string_view piece_;
  std::vector<Symbol> symbols_;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates_;
};

std::optional<Token> Bpe::find(std::string_view spelling) const {
  const auto found = vocabulary.find(spelling);
  return found == vocabulary.end() ? std::nullopt : std::optional(found->second);
}

PieceEncoder::PieceEncoder(const Bpe& bpe) : merger_(std::make_unique<Merger>(bpe)) {}

PieceEncoder::~PieceEncoder() = default;

void PieceEncoder::encode(std::string_view piece, std::vector<Token>& tokens) { merger_->encode(piece, tokens); }

}  // namespace headrace
