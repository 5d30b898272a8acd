#include "backend/script.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace headrace::testing {
namespace {

using Kind = Attempt::Kind;

constexpr float kTemperature = 1e7F;

// The noise rises as its random bits fall.
Token luckiest(uint64_t seed, int position, std::span<const Token> tokens) {
  const uint64_t stream = noise_stream(seed, position);
  return std::ranges::min(tokens, {}, [&](Token token) { return random_bits(stream, token); });
}

std::vector<Token> all_tokens() {
  std::vector<Token> tokens(kTinyVocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

std::string describe(const Run& run) {
  return fmt::format("{} tokens from {} {}drafts, proposing {}", run.count, run.verified, run.guessed ? "guessed " : "",
                     std::span(run.proposal.tokens, std::clamp(run.proposal.count, 0, kMaxDrafts)));
}

}  // namespace

Attempt nth_attempt(int index) {
  std::vector<Attempt> all = {{Kind::kShort, 7, 0}, {Kind::kShort, 5, 2}, {Kind::kEmpty, 3}, {Kind::kEmpty, 7},
                              {Kind::kMistaken, 1}, {Kind::kMistaken, 6}, {Kind::kAhead, 4}};
  for (int drafts = 0; drafts <= kMaxDrafts; ++drafts) {
    for (int right = 0; right <= drafts; ++right) all.push_back({Kind::kLong, drafts, right});
  }
  return all[size_t{13} * index % all.size()];  // Their number is prime.
}

Sequence& Script::seat(int lane, int prompt_length, std::optional<int> stop_draw) {
  Part& part = parts_[lane] = {.seed = static_cast<uint64_t>(lane), .text = random_tokens(prompt_length, lane)};
  const std::vector<Token> vocabulary = all_tokens();
  for (int position = prompt_length; position < model_.max_positions + Guess::kMaxTokens; ++position) {
    part.text.push_back(luckiest(part.seed, position, vocabulary));
  }
  Sampling sampling{.distribution = {.temperature = kTemperature, .seed = part.seed}};
  if (stop_draw) sampling.stop_tokens = {part.stop_token.emplace(part.text[prompt_length + *stop_draw])};
  return rig_.seat(lane, std::span(part.text).first(prompt_length), sampling);
}

Row Script::prefill(int lane, int count, int proposes) {
  Sequence& sequence = rig_[lane];
  count = std::min<int>(
      {count, rig_.room_at(sequence.position), static_cast<int>(sequence.prompt.size()) - sequence.position});
  Row row = sequence.prefill(count);
  Part& part = parts_.at(lane);
  part.anchor = sequence.position - 1;
  if (row.draws) foresee(part, row, {}, false, {.proposes = proposes});
  return row;
}

Row Script::decode(int lane, Attempt attempt) {
  Sequence& sequence = rig_[lane];
  Part& part = parts_.at(lane);
  attempt.drafts = std::min({attempt.drafts, rig_.room_at(sequence.position) - 1, rig_.room_at(part.anchor) - 1});
  Row row = sequence.decode(attempt.drafts);
  row.guess = guess_for(part, attempt);

  const bool holds = attempt.kind == Kind::kLong || (attempt.kind == Kind::kShort && attempt.right > 0);
  Drafts drafts = part.runs.back().run.proposal;
  if (holds) {
    const int first = part.anchor + 1 - row.guess.position;
    drafts.count = std::min(row.guess.count - first, kMaxDrafts);
    std::copy_n(row.guess.tokens + first, drafts.count, drafts.tokens);
  }
  drafts.count = part.stopped ? 0 : std::min(drafts.count, attempt.drafts);
  foresee(part, row, drafts, holds && drafts.count > 0, attempt);
  return row;
}

// Like the host's, a guess starts up to a whole step before the anchor.
Guess Script::guess_for(const Part& part, const Attempt& attempt) {
  if (attempt.kind == Kind::kEmpty) return {};
  const int lead = attempt.kind == Kind::kAhead ? -1 : std::min<int>(part.anchor, part.runs.size() % (kMaxDrafts + 2));
  Guess guess{.position = part.anchor - lead,
              .count = attempt.kind == Kind::kShort ? lead + 1 + attempt.right : Guess::kMaxTokens};
  std::copy_n(&part.text[guess.position], guess.count, guess.tokens);
  if (const int wrong = attempt.kind == Kind::kMistaken ? lead : lead + 1 + attempt.right; wrong < guess.count) {
    guess.tokens[wrong] = (guess.tokens[wrong] + 1) % kTinyVocabulary;
  }
  return guess;
}

void Script::foresee(Part& part, Row& row, const Drafts& drafts, bool guessed, const Attempt& attempt) const {
  part.runs.push_back({{.verified = drafts.count, .guessed = guessed}, part.anchor, attempt});
  Run& run = part.runs.back().run;
  for (bool goes_on = !part.stopped; goes_on; ++run.count) {
    const Token drawn = part.text[++part.anchor];
    part.stopped = drawn == part.stop_token;
    goes_on = !part.stopped && run.count < drafts.count && drafts.tokens[run.count] == drawn;
  }

  if (!model_.drafter || row.position + row.token_count() + model_.drafter->reach() > model_.max_positions) return;
  row.proposes = std::min(attempt.proposes, model_.drafter->max_drafts);
  const std::vector<Token> known = model_.drafter->head_tokens.empty() ? all_tokens() : model_.drafter->head_tokens;
  for (Drafts& proposal = run.proposal; !part.stopped && proposal.count < row.proposes; ++proposal.count) {
    proposal.tokens[proposal.count] = luckiest(part.seed, part.anchor + 1 + proposal.count, known);
  }
}

::testing::AssertionResult Script::was_followed() const {
  for (const auto& [lane, part] : parts_) {
    const Sequence& sequence = rig_[lane];
    const std::vector<Token> text = sequence.text();
    if (sequence.runs.size() != part.runs.size())
      return ::testing::AssertionFailure() << "lane " << lane << " lacks runs";
    for (size_t i = 0; i < part.runs.size(); ++i) {
      const auto& [run, anchor, attempt] = part.runs[i];
      const auto failure = [&, anchor = anchor, attempt = attempt, lane = lane] {
        return ::testing::AssertionFailure()
               << fmt::format("lane {}, run {} (anchor at {}, guess of kind {}, {} drafts, {} right): ", lane, i,
                              anchor, static_cast<int>(attempt.kind), attempt.drafts, attempt.right);
      };
      if (describe(sequence.runs[i]) != describe(run)) {
        return failure() << describe(sequence.runs[i]) << "; expected " << describe(run);
      }
      const auto tokens = [first = anchor + 1, count = run.count](std::span<const Token> of) {
        return fmt::format("{}", of.subspan(first, count));
      };
      if (tokens(text) != tokens(part.text))
        return failure() << "drew " << tokens(text) << ", not " << tokens(part.text);
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace headrace::testing
