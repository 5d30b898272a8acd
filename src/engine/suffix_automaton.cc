#include "engine/suffix_automaton.h"

#include <cstddef>

namespace headrace {

// A text of n tokens has fewer than 2n states, and fewer than n edges beyond one for each state.
SuffixAutomaton::SuffixAutomaton(int expected_length) {
  text_.reserve(expected_length);
  states_.reserve(2 * static_cast<size_t>(expected_length));
  edges_.reserve(expected_length);
  states_.push_back({.length = 0, .end = 0, .link = kNone});
}

void SuffixAutomaton::append(Token token) {
  text_.push_back(token);
  const auto whole = static_cast<Index>(states_.size());
  states_.push_back({.length = length(), .end = length(), .link = 0});
  for (Index state = last_; state != kNone; state = states_[state].link) {
    Index& next = target(state, token);
    if (next != kNone) {
      const Index link = states_[next].length == states_[state].length + 1 ? next : split(state, token);
      states_[whole].link = link;
      break;
    }
    next = whole;
  }
  last_ = whole;
}

Guess SuffixAutomaton::guess() const {
  Guess guess{.position = length() - 1, .count = Guess::kMaxTokens};
  const int source = states_[match()].end - 1;
  for (int index = 0; index < guess.count; ++index) {
    guess.tokens[index] =
        source + index < length() ? text_[source + index] : guess.tokens[source + index - guess.position];
  }
  return guess;
}

// Makes the edge, with no target yet, if the state lacks it.
SuffixAutomaton::Index& SuffixAutomaton::target(Index state, Token token) {
  if (text_[states_[state].end] == token) return states_[state].first;
  Index* place = &states_[state].others;
  for (auto bits = static_cast<uint32_t>(token); *place != kNone; bits >>= 1) {
    Edge& edge = edges_[*place];
    if (edge.token == token) return edge.target;
    place = &edge.children[bits & 1];
  }
  *place = static_cast<Index>(edges_.size());
  return edges_.emplace_back(Edge{.token = token, .target = kNone}).target;
}

// The shorter substrings of the state that `token` leads to now end in one more place, and get a state of their own.
SuffixAutomaton::Index SuffixAutomaton::split(Index state, Token token) {
  const Index longer = target(state, token);
  const auto shorter = static_cast<Index>(states_.size());
  State copy = states_[longer];
  copy.length = states_[state].length + 1;
  copy.others = copy_edges(copy.others);
  states_.push_back(copy);
  states_[longer].link = shorter;
  for (; state != kNone; state = states_[state].link) {
    Index& next = target(state, token);
    if (next != longer) break;
    next = shorter;
  }
  return shorter;
}

SuffixAutomaton::Index SuffixAutomaton::copy_edges(Index edge) {
  if (edge == kNone) return kNone;
  Edge copy = edges_[edge];
  for (Index& child : copy.children) child = copy_edges(child);
  edges_.push_back(copy);
  return static_cast<Index>(edges_.size()) - 1;
}

}  // namespace headrace
