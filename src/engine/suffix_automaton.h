// Finds where the end of a growing text has occurred before.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/drafts.h"
#include "core/ids.h"

namespace headrace {

// A state stands for the substrings that end at one set of positions. Appending takes constant time on average, and a
// token takes at most 60 bytes.
class SuffixAutomaton {
 public:
  // Sets address space aside, so that nothing is moved before the text is this long.
  explicit SuffixAutomaton(int expected_length = 0);

  void append(Token token);

  int length() const { return static_cast<int>(text_.size()); }

  // The length of the longest suffix that has also ended earlier.
  int match_length() const { return states_[match()].length; }

  // What followed that suffix's first occurrence. There must be a match.
  Token next() const { return text_[states_[match()].end]; }

  // The last token, and then as much as fits of what followed. A copy that reaches the end goes on with itself.
  Guess guess() const;

 private:
  using Index = int32_t;
  static constexpr Index kNone = -1;

  // Most states have only the edge for the token at `end`, which therefore needs no Edge.
  struct State {
    int length;            // Of its longest substring.
    int end;               // The position after their first occurrence.
    Index link;            // The state of the longest suffix that ends in more places.
    Index first = kNone;   // Where the token at `end` leads.
    Index others = kNone;  // The root of its other edges.
  };

  // A digital search tree: at depth d, bit d of the token picks the child.
  struct Edge {
    Token token;
    Index target;
    std::array<Index, 2> children = {kNone, kNone};
  };

  Index match() const { return last_ == 0 ? 0 : states_[last_].link; }
  Index& target(Index state, Token token);
  Index split(Index state, Token token);
  Index copy_edges(Index edge);

  std::vector<Token> text_;
  std::vector<State> states_;
  std::vector<Edge> edges_;
  Index last_ = 0;  // The state of the whole text.
};

}  // namespace headrace
