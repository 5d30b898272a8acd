// Tiny pools, and conversations that share prefixes.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "engine/pipeline_rig.h"

namespace headrace {

// The first `kept` tokens of a prompt, and then others.
inline Generation branch(Generation generation, int kept, int added, int seed) {
  std::vector<Token> rest = make_generation(added, 0, seed).prompt;
  if (kept < std::ssize(generation.prompt)) rest.front() = (generation.prompt[kept] + 1 + seed % 7) % kFakeVocabulary;
  generation.prompt.resize(kept);
  generation.prompt.insert(generation.prompt.end(), rest.begin(), rest.end());
  return generation;
}

inline Generation with_reply(Generation generation) {
  for (const ScoredToken& token : baseline(generation).tokens) generation.prompt.push_back(token.token);
  return generation;
}

class RandomWorkload {
 public:
  explicit RandomWorkload(int seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  Pool pool() {
    Pool pool{.lanes = between(1, 8), .step_tokens = between(1, 30), .page_tokens = between(2, 5)};
    pool.state_pages = between(0, 2);
    pool.pages = pool.state_pages + between(3, 40);
    if (one_in(3)) pool.chunks = {.tokens = between(1, 14), .page_tokens = between(2, 4)};
    pool.spill_pages = one_in(2) ? between(1, 30) : 0;
    pool.caching = {.spacing = between(0, 2), .interval = between(5, 60)};
    pool.doubling_context = between(0, 20);
    return pool;
  }

  // Most branch from an earlier prompt or reply.
  Generation generation(int longest) {
    Generation next = make_generation(between(1, longest - 1), 0, between(0, 1000));
    if (!earlier_.empty() && !one_in(5)) {
      const Generation& source = earlier_[between(0, static_cast<int>(earlier_.size()) - 1)];
      const auto length = static_cast<int>(source.prompt.size());
      next.prompt = branch(source, one_in(2) ? length : between(0, length), between(1, 9), between(0, 3)).prompt;
      next.prompt.resize(
          std::min<int>({longest - 1, static_cast<int>(next.prompt.size()), one_in(6) ? length : longest}));
    }
    const auto length = static_cast<int>(next.prompt.size());
    next.max_tokens = between(0, std::min(longest - length, 20));
    if (one_in(2)) next.stop_tokens = {between(0, 20), between(0, 20), between(0, 20)};
    if (one_in(3)) next.prompt_logprobs = between(0, 2);
    if (one_in(4)) next.priority = between(-1, 1);
    if (one_in(10)) next.cache_salt = "tenant";
    for (int place = between(0, 9); place < length; place += between(1, 9)) next.boundaries.push_back(place);
    earlier_.push_back(with_reply(next));
    if (one_in(20)) next.prompt[between(0, length - 1)] = kOverflowingToken;
    return next;
  }

 private:
  std::mt19937 random_;
  std::vector<Generation> earlier_;
};

}  // namespace headrace
