// Joins each sequence's progress into a whole reply, and compares that with the baseline.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "core/portable.h"
#include "engine/engine.h"
#include "engine/fake_backend.h"

namespace headrace {

inline Generation make_generation(int prompt_length, int max_tokens, int seed = 0) {
  Generation generation{.max_tokens = max_tokens, .sampling = {.distribution = {.seed = static_cast<uint64_t>(seed)}}};
  for (int index = 0; index < prompt_length; ++index) {
    generation.prompt.push_back(static_cast<Token>(random_bits(seed, index) % kFakeVocabulary));
  }
  return generation;
}

class Transcripts {
 public:
  void record(const std::vector<Progress>& news) {
    for (const Progress& progress : news) {
      const auto [entry, first] = replies_.try_emplace(progress.sequence, progress);
      if (first) continue;
      Progress& reply = entry->second;
      EXPECT_FALSE(reply.finish) << "progress after the finish";
      EXPECT_TRUE(progress.prompt.empty()) << "prompt logprobs after the first progress";
      reply.tokens.insert(reply.tokens.end(), progress.tokens.begin(), progress.tokens.end());
      reply.finish = progress.finish;
    }
  }

  Progress reply(SequenceId id) const { return replies_.contains(id) ? replies_.at(id) : Progress{}; }

  void expect_baseline(SequenceId id, const Generation& generation) const {
    const Progress expected = baseline(generation);
    EXPECT_EQ(reply(id).finish, expected.finish);
    EXPECT_EQ(comparable(reply(id).prompt), comparable(expected.prompt));
    EXPECT_EQ(comparable(reply(id).tokens), comparable(expected.tokens));
  }

  void expect_start_of_baseline(SequenceId id, const Generation& generation) const {
    auto expected = comparable(baseline(generation).tokens);
    expected.resize(std::min(expected.size(), reply(id).tokens.size()));
    EXPECT_EQ(comparable(reply(id).tokens), expected);
  }

 private:
  static std::vector<std::tuple<Token, float, int>> comparable(const std::vector<ScoredToken>& tokens) {
    std::vector<std::tuple<Token, float, int>> values;
    values.reserve(tokens.size());
    for (const ScoredToken& token : tokens) values.emplace_back(token.token, token.logprob, token.top_count);
    return values;
  }

  std::map<SequenceId, Progress> replies_;
};

}  // namespace headrace
