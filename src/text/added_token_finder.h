#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace headrace {

// Finds added tokens in a text: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  // Gets a stretch of ordinary text, which may be empty, and the added token after it. The last stretch has none.
  using Visitor = std::function<void(std::string_view plain, std::optional<Token> token)>;
  using Filter = std::function<bool(const AddedToken& token, size_t offset)>;

  // The token must outlive the finder.
  void add(std::string_view spelling, const AddedToken& token);

  // A spelling that `accept` turns down stays in the ordinary text.
  void split(std::string_view text, const Filter& accept, const Visitor& visit) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    const AddedToken* token = nullptr;
  };
  struct Match {
    const AddedToken* token = nullptr;
    size_t end = 0;
  };

  Match longest_at(std::string_view text, size_t start, const Filter& accept) const;

  std::vector<Node> trie_{1};
  std::bitset<256> first_bytes_;
};

}  // namespace headrace
