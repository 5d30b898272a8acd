#include "engine/forecast.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int kRoomForOutput = 1024;
constexpr float kFirstProposalChance = 0.7F;

// Before anything is known: a sixth after one token, a half after four, and nine tenths after sixteen.
float first_chance_after_match(int length) {
  const auto tokens = static_cast<float>(std::min(length, Acceptance::kLongestMatch));
  return 1 - 48 / (tokens * (tokens + 8) + 48);
}

}  // namespace

Forecast::Forecast(const Speculation& speculation, Acceptance& common, int prompt_length)
    : speculation_(speculation),
      common_(common),
      prompt_length_(prompt_length),
      automaton_(prompt_length + kRoomForOutput) {}

// Whether a guess would have been right shows in the output for free, so this needs no draft to be verified.
int Forecast::read(std::span<const Token> tokens, int budget) {
  const int count = std::min(budget, static_cast<int>(tokens.size()) - automaton_.length());
  for (const Token token : tokens.subspan(automaton_.length(), count)) {
    if (const int match = automaton_.match_length(); match > 0 && automaton_.length() >= prompt_length_) {
      own_.after_match(match).record(automaton_.next() == token);
      common_.after_match(match).record(automaton_.next() == token);
    }
    automaton_.append(token);
  }
  return count;
}

// A guess is verified only if it has foreseen the tokens in flight, and then it takes the proposal's place. Unless the
// policy adapts, no chance has a say, since chances depend on earlier sequences.
Prospect Forecast::of_row(const Row& row, std::span<const Token> tokens) {
  const Prospect proposed = of_proposal(proposes_);
  int match = automaton_.match_length();
  if (automaton_.length() < std::ssize(tokens) || match < speculation_.min_match) return proposed;

  float holds = 1;
  for (int unseen = tokens_in_flight(row, tokens); unseen > 0; --unseen) holds *= chance_after_match(match++);
  if (speculation_.adaptive && chance_after_match(match) < proposed.chances[0]) return proposed;

  Prospect both;
  for (float guessed = holds; both.count < speculation_.max_drafts; ++both.count) {
    guessed *= chance_after_match(match++);
    if (both.count >= proposed.count && speculation_.adaptive && guessed < speculation_.min_chance) break;
    both.chances[both.count] = guessed + (1 - holds) * proposed.chances[both.count];
  }
  if (both.count > 0) both.guess = automaton_.guess();
  return both;
}

// A place that has seldom been reached is taken to be like the one before it.
Prospect Forecast::of_proposal(int count) {
  Prospect prospect{.count = count};
  float common = kFirstProposalChance;
  float chance = 1;
  for (int place = 0; place < count; ++place) {
    common = common_.at_place(place).estimate(common);
    chance *= own_.at_place(place).estimate(common);
    prospect.chances[place] = chance;
  }
  return prospect;
}

void Forecast::launched(const Row& row) {
  offered_.push_back(std::min(row.drafts, proposes_));
  drafts_ = row.drafts;
  proposes_ = row.proposes;
  guess_ = row.guess;
}

// A draft that the confidence head has cut counts as rejected: it had room in the step, and gave no token.
void Forecast::landed(const Run& run) {
  const int tried = run.guessed ? 0 : std::min(offered_.front(), run.count);
  for (int place = 0; place < tried; ++place) {
    own_.at_place(place).record(place + 1 < run.count);
    common_.at_place(place).record(place + 1 < run.count);
  }
  offered_.pop_front();
  proposal_ = run.proposal;
}

float Forecast::chance_after_match(int length) {
  return own_.after_match(length).estimate(common_.after_match(length).estimate(first_chance_after_match(length)));
}

// The most that the row before this one will add, now that its anchor is known.
int Forecast::tokens_in_flight(const Row& row, std::span<const Token> tokens) const {
  const int last = static_cast<int>(tokens.size()) - 1;
  return row.position == last ? 0 : 1 + choose_drafts(tokens.back(), last, guess_, proposal_, drafts_).count;
}

}  // namespace headrace
