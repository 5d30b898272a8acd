// What one sequence's next drafts are, and how likely each is to be accepted.
#pragma once

#include <array>
#include <deque>
#include <span>

#include "backend/step.h"
#include "engine/acceptance.h"
#include "engine/speculation.h"
#include "engine/suffix_automaton.h"

namespace headrace {

struct Prospect {
  int count = 0;
  std::array<float, kMaxDrafts> chances = {};  // That each draft and all before it are accepted, so never rising.
  Guess guess;
};

class Forecast {
 public:
  // `common` is shared by all sequences, and stands in where this one has little experience. Both must outlive it.
  Forecast(const Speculation& speculation, Acceptance& common, int prompt_length);

  // Catches up with the sequence's tokens, by at most `budget` of them. Returns how many it has read.
  int read(std::span<const Token> tokens, int budget);

  // For a decoding row, which is planned without drafts so far.
  Prospect of_row(const Row& row, std::span<const Token> tokens);

  // For a proposal of this many drafts.
  Prospect of_proposal(int count);

  void launched(const Row& row);
  void landed(const Run& run);
  void fade(float factor) { own_.fade(factor); }

 private:
  float chance_after_match(int length);
  int tokens_in_flight(const Row& row, std::span<const Token> tokens) const;

  const Speculation& speculation_;
  Acceptance& common_;
  Acceptance own_;
  int prompt_length_;
  SuffixAutomaton automaton_;

  // Of the row that was launched last.
  int drafts_ = 0;
  int proposes_ = 0;
  Guess guess_;

  Drafts proposal_;          // From the row that landed last.
  std::deque<int> offered_;  // For each row in flight, how many drafts of a proposal it had room for.
};

}  // namespace headrace
