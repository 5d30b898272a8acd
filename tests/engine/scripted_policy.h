// A draft policy that knows each reply in advance, and makes its mistakes to order.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "engine/draft_policy.h"
#include "engine/fake_backend.h"

namespace headrace {

struct Script {
  int seed = 0;
  // Every row has all the drafts that it may, of which this many are accepted. Without it, all wishes are random.
  std::optional<int> right;
};

class ScriptedPolicy : public DraftPolicy {
 public:
  // Ids index `generations`.
  ScriptedPolicy(const Script& script, const std::vector<Generation>& generations)
      : script_(script), generations_(generations), random_(script.seed) {}

  std::vector<DraftWish> wish(const Plan& plan, const Scheduler& scheduler) override {
    std::vector<DraftWish> wishes;
    for (const SequenceId id : plan.sequences) {
      DraftWish wish{.drafts = kMaxDrafts, .guess = guess(id, std::ssize(scheduler.tokens(id)) - 1)};
      if (!script_.right) {
        wish.drafts = up_to(kMaxDrafts);
        wish.guess.count = std::min(wish.guess.count, up_to(2 * Guess::kMaxTokens) - up_to(4));
        wish.guess.count = up_to(2) == 0 ? 0 : std::max(wish.guess.count, 0);
        wish.proposes = up_to(kMaxDrafts);
      }
      wishes.push_back(wish);
    }
    return wishes;
  }

  void launched(const Plan& /*plan*/) override {}
  void landed(std::span<const RowResult> /*rows*/) override {}
  void remove(SequenceId id) override { replies_.erase(id); }

 private:
  int up_to(int most) { return static_cast<int>(random_() % (most + 1)); }

  // With `right`, each step is to end 1 + right tokens after the one before. A guess must foresee the anchors, so it
  // errs only at the end of the row that it is for.
  Guess guess(SequenceId id, int position) {
    const Generation& generation = generations_.at(static_cast<size_t>(id));
    if (!replies_.contains(id)) replies_.emplace(id, baseline(generation).tokens);
    const std::vector<ScoredToken>& reply = replies_.at(id);
    const int seen = position + 1 - static_cast<int>(generation.prompt.size());
    Guess guess{.position = position};
    for (int index = seen - 1; index < std::ssize(reply) && guess.count < Guess::kMaxTokens; ++index) {
      const bool errs =
          script_.right ? guess.count == (seen == 0 ? 1 : 1 + *script_.right) + 1 + *script_.right : up_to(7) == 0;
      const Token token = index < 0 ? generation.prompt.back() : reply[index].token;
      guess.tokens[guess.count++] = errs ? (token + 1) % kFakeVocabulary : token;
    }
    return guess;
  }

  Script script_;
  const std::vector<Generation>& generations_;
  std::mt19937 random_;
  std::map<SequenceId, std::vector<ScoredToken>> replies_;
};

}  // namespace headrace
