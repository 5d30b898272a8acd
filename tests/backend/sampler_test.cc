// Each back end's sampler against a plain, sorting one, on a model whose logits are known exactly.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "backend/rig.h"
#include "backend/tiny_models.h"

namespace headrace::testing {
namespace {

constexpr int kLanes = 32;

// A long tail with many ties, under a few likely tokens, of which two tie and one is the last of the vocabulary.
std::vector<float> make_logits(int vocabulary) {
  std::vector<float> logits(vocabulary);
  for (Token token = 0; token < vocabulary; ++token) {
    const float steps = token % 2 == 0 ? 8 : 2048;
    logits[token] = std::round((10 * random_unit(1, token) * random_unit(2, token) - 9) * steps) / steps;
  }
  const std::map<Token, float> likely = {{vocabulary - 1, 5}, {700, 5},   {0, 4.5}, {41, 4.25},
                                         {42, 4.25},          {333, 3.5}, {9, 3}};
  for (const auto& [token, logit] : likely) logits[token] = logit;
  return logits;
}

struct Candidate {
  Token token;
  double logit;
};

std::vector<Candidate> in_order(const std::vector<float>& logits) {
  std::vector<Candidate> candidates(logits.size());
  for (Token token = 0; token < std::ssize(logits); ++token) candidates[token] = {token, logits[token]};
  std::ranges::sort(candidates, {}, [](const Candidate& c) { return std::pair(-c.logit, c.token); });
  return candidates;
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += std::exp(candidate.logit);
  return total;
}

// The tokens that can follow, most likely first, with the logarithms of their odds against the first.
std::vector<Candidate> candidates_for(std::vector<float> logits, const Sampling& sampling,
                                      const std::vector<Token>& prompt, const std::vector<Token>& output) {
  const Distribution& distribution = sampling.distribution;
  for (const BiasedToken& biased : sampling.biased) logits[biased.token] += biased.bias;
  if (std::ssize(prompt) + std::ssize(output) < sampling.suppressed_until) {
    for (const Token token : sampling.suppressed) logits[token] = -INFINITY;
  }
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const auto times = static_cast<float>(std::ranges::count(output, token));
    const auto& [repetition, presence, frequency] = distribution.penalties;
    if (times > 0 || std::ranges::count(prompt, token) > 0) {
      logits[token] = logits[token] > 0 ? logits[token] / repetition : logits[token] * repetition;
    }
    if (times > 0) logits[token] = logits[token] - presence - frequency * times;
  }

  std::vector<Candidate> kept = in_order(logits);
  if (distribution.temperature == 0) return {{kept.front().token, 0}};
  const double largest = kept.front().logit;
  for (Candidate& candidate : kept) candidate.logit = (candidate.logit - largest) / distribution.temperature;
  const auto cut_below = [&](double least) {
    std::erase_if(kept, [=](const Candidate& c) { return c.logit < least; });
  };
  cut_below(std::log(double{distribution.min_p}));
  if (distribution.top_k > 0 && distribution.top_k < std::ssize(kept)) cut_below(kept[distribution.top_k - 1].logit);
  if (distribution.top_p < 1) {
    auto last = kept.begin();
    for (double missing = distribution.top_p * total_weight(kept); (missing -= std::exp(last->logit)) > 0;) ++last;
    cut_below(last->logit);
  }
  return kept;
}

Token winner_of(std::vector<Candidate> candidates, uint64_t seed, int position) {
  for (Candidate& candidate : candidates)
    candidate.logit += gumbel_noise(noise_stream(seed, position), candidate.token);
  return std::ranges::max(candidates, {}, &Candidate::logit).token;
}

class Sampler : public ::testing::TestWithParam<std::tuple<Device, int>> {
 protected:
  void SetUp() override {
    const auto [device, vocabulary] = GetParam();
    if (const auto why = why_unavailable(device)) GTEST_SKIP() << *why;
    logits = make_logits(vocabulary);
    model.emplace(logits);
    rig.emplace(device, model->model(),
                BackendOptions{.max_num_seqs = kLanes, .max_num_batched_tokens = 256, .poison = Poison::kNan});
  }

  bool is_large() const { return logits.size() > 100'000; }

  // Draws `count` tokens for each setting, all in one batch, after `prompt` and `output`.
  std::vector<std::vector<Token>> draw(const std::vector<Sampling>& settings, int count,
                                       const std::vector<Token>& output = {}) {
    const int lanes = static_cast<int>(settings.size());
    for (int step = 0; step < count; ++step) {
      std::vector<Row> rows(lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        if (step == 0) rig->seat(lane, prompt, settings[lane], output).top_logprobs.reset();
        rows[lane] = step == 0 ? (*rig)[lane].prefill() : (*rig)[lane].decode();
        rows[lane].scored = {};
      }
      rig->run(rows);
    }
    std::vector<std::vector<Token>> drawn(lanes);
    for (int lane = 0; lane < lanes; ++lane) drawn[lane] = tokens_of((*rig)[lane].scores);
    return drawn;
  }

  void expect_reference_draws(std::vector<Sampling> settings) {
    for (size_t lane = 0; lane < settings.size(); ++lane) settings[lane].distribution.seed = lane;
    const auto drawn = draw(settings, is_large() ? 4 : 60);
    for (size_t lane = 0; lane < settings.size(); ++lane) {
      std::vector<Token> expected;
      while (expected.size() < drawn[lane].size()) {
        const int position = static_cast<int>(prompt.size() + expected.size());
        expected.push_back(winner_of(candidates_for(logits, settings[lane], prompt, expected), lane, position));
      }
      EXPECT_EQ(drawn[lane], expected) << "setting " << lane;
    }
  }

  const std::vector<Token> prompt = {700, 5, 41};
  std::vector<float> logits;
  std::optional<ConstantModel> model;
  std::optional<Rig> rig;
};

TEST_P(Sampler, TemperatureAndCutsMatchTheReference) {
  expect_reference_draws({
      {{.temperature = 0}},
      {{.temperature = 1e-5F}},
      {{.temperature = 0.7F}},
      {{.temperature = 2}},
      {{.top_k = 1}},                     // Two tokens tie.
      {{.temperature = 50, .top_k = 4}},  // So do the fourth and the fifth.
      {{.temperature = 50, .top_k = 12}},
      {{.temperature = 5, .top_k = 900}},
      {{.top_k = 1 << 30}},
      {{.top_p = 1e-6F}},
      {{.top_p = 0.6F}},
      {{.temperature = 3, .top_p = 0.1F}},
      {{.min_p = 1}},
      {{.temperature = 4, .min_p = 0.65F}},
      {{.temperature = 4, .top_k = 7, .top_p = 0.45F}},
      {{.temperature = 4, .top_k = 500, .top_p = 0.8F, .min_p = 0.5F}},
  });
}

TEST_P(Sampler, BiasSuppressionAndPenaltiesMatchTheReference) {
  const Token last = static_cast<Token>(logits.size()) - 1;
  Sampling fullest{.suppressed_until = 1000};
  for (Token token = 0; token < std::min(kMaxBiasedTokens, last); ++token)
    fullest.biased.push_back({token, 3 * random_unit(3, token)});
  for (Token token = 0; token < kMaxSuppressedTokens; ++token) fullest.suppressed.push_back(last - token);
  expect_reference_draws({
      {{.temperature = 0, .penalties = {.repetition = 1.7F}}},
      {{.temperature = 0, .penalties = {.presence = 0.6F}}},
      {{.temperature = 0, .penalties = {.frequency = 0.3F}}},
      {{.top_k = 3, .penalties = {.repetition = 0.8F, .presence = -0.5F, .frequency = 0.7F}}},
      {.distribution = {.temperature = 0, .penalties = {.repetition = 3}}, .biased = {{5, 22}, {last, -100}}},
      {.distribution = {.temperature = 0}, .suppressed = {700, last}, .suppressed_until = 5},
      {.distribution = {.top_p = 0.5F}, .biased = {{0, 100}}, .suppressed = {0}, .suppressed_until = 6},
      fullest,
  });
}

TEST_P(Sampler, DrawsDependOnNeitherTheBatchNorPreemption) {
  const Sampling sampling{{.top_k = 10, .penalties = {1.2F, 0.5F, 0.4F}, .seed = 11}};
  const std::vector<Token> alone = draw({sampling}, 10).front();

  std::vector<Sampling> crowd(19, {{.penalties = {.frequency = 1}, .seed = 12}});
  crowd[17] = sampling;
  const auto among_others = draw(crowd, 10);
  EXPECT_EQ(among_others[17], alone);
  EXPECT_NE(among_others[0], alone);

  const auto resumed = draw({sampling}, 4, {alone.begin(), alone.begin() + 6}).front();
  EXPECT_EQ(resumed, std::vector(alone.begin() + 6, alone.end()));
}

TEST_P(Sampler, FrequenciesPassAChiSquareTest) {
  for (const Distribution& distribution : {Distribution{}, {.temperature = 2, .top_k = 40, .top_p = 0.9F}}) {
    std::vector<Sampling> settings(kLanes, {distribution});
    for (int lane = 0; lane < kLanes; ++lane) settings[lane].distribution.seed = lane;
    const int steps = is_large() ? 12 : 200;
    std::map<Token, int> counts;
    for (const std::vector<Token>& tokens : draw(settings, steps)) {
      for (const Token token : tokens) ++counts[token];
    }

    // Tokens are pooled, in order, into bins that expect at least ten draws.
    const std::vector<Candidate> candidates = candidates_for(logits, {distribution}, prompt, {});
    const double draws_per_weight = kLanes * steps / total_weight(candidates);
    double statistic = 0;
    double expected = 0;
    int observed = 0;
    int bins = 0;
    for (const Candidate& candidate : candidates) {
      expected += draws_per_weight * std::exp(candidate.logit);
      if (const auto count = counts.extract(candidate.token)) observed += count.mapped();
      if (expected < 10) continue;
      statistic += (observed - expected) * (observed - expected) / expected;
      expected = observed = 0;
      ++bins;
    }
    EXPECT_TRUE(counts.empty()) << "a token that was cut has been drawn";
    EXPECT_LT(statistic, bins + 4 * std::sqrt(2.0 * bins)) << bins << " bins";
  }
}

TEST_P(Sampler, LogprobsAreOfTheRawDistribution) {
  const std::vector<Candidate> order = in_order(logits);
  const double log_total = std::log(total_weight(order));
  constexpr double kTolerance = 2e-5;  // Some twenty units in the last place of a logprob near -10.
  const Sampling sampling{{.temperature = 3, .top_k = 500, .penalties = {2, 1, 1}}, {{700, -5}, {8, 9}}, {0}, 100};
  const std::vector<Token> text = {1, 700, order.front().token, 42, 0, 2, 4, static_cast<Token>(logits.size()) - 1};

  for (const int top_count : {0, 1, 4, kMaxTopLogprobs}) {
    rig->seat(0, text, sampling).top_logprobs = top_count;
    for (const ScoredToken& score : rig->finish_alone((*rig)[0], 3)) {
      const float own = logits[score.token];
      EXPECT_TRUE(score.finite);
      EXPECT_NEAR(score.logprob, own - log_total, kTolerance);
      EXPECT_EQ(score.rank, 1 + std::ranges::count_if(logits, [own](float logit) { return logit > own; }));
      ASSERT_EQ(score.top_count, top_count);
      for (int i = 0; i < top_count; ++i) {
        EXPECT_EQ(score.top[i].token, order[i].token);
        EXPECT_NEAR(score.top[i].logprob, order[i].logit - log_total, kTolerance);
      }
    }
  }
}

std::string name_of(const ::testing::TestParamInfo<Sampler::ParamType>& info) {
  return "Vocabulary" + std::to_string(std::get<int>(info.param));
}

using ::testing::Combine;
using ::testing::Values;
INSTANTIATE_TEST_SUITE_P(Cpu, Sampler, Combine(Values(Device::kCpu), Values(1003, 163'840)), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, Sampler, Combine(Values(Device::kCuda), Values(1003, 163'840)), name_of);

}  // namespace
}  // namespace headrace::testing
