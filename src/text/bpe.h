// Byte-pair encoding: start from single units, and join the adjacent pair of lowest rank until none is left.
#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/ids.h"

namespace headrace {

struct Bpe {
  struct Merge {
    int32_t rank;
    Token result;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  boost::unordered_flat_map<std::string, Token, Hash, std::equal_to<>> vocabulary;
  // Without a table, as in tiktoken, any two neighbours that spell a token may join, and its id is the rank.
  std::optional<boost::unordered_flat_map<std::pair<Token, Token>, Merge>> merges;
  // A byte that has no token is dropped, as the reference drops it.
  std::array<std::optional<Token>, 256> byte_tokens;
  bool starts_from_characters = false;  // Only a character outside the vocabulary then starts as bytes.
  bool takes_whole_pieces = false;      // A piece that is a token is used without merging.

  std::optional<Token> find(std::string_view spelling) const;
};

// Encodes one piece after another, in the same buffers. The vocabulary must outlive it.
class PieceEncoder {
 public:
  explicit PieceEncoder(const Bpe& bpe);
  ~PieceEncoder();

  // Appends the piece's tokens. A piece of n bytes costs O(n log n) time, and some 40 n bytes of memory.
  void encode(std::string_view piece, std::vector<Token>& tokens);

 private:
  class Merger;
  std::unique_ptr<Merger> merger_;
};

}  // namespace headrace
