// Each back end's sampler against a plain, sorting one, on a model whose logits are known exactly.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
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

using Allows = std::function<bool(int position, Token token)>;

// The tokens that can follow, most likely first, with the logarithms of their odds against the first.
std::vector<Candidate> candidates_for(std::vector<float> logits, const Sampling& sampling,
                                      const std::vector<Token>& prompt, const std::vector<Token>& output,
                                      const Allows& allows = {}) {
  const Distribution& distribution = sampling.distribution;
  for (const BiasedToken& biased : sampling.biased) logits[biased.token] += biased.bias;
  const int position = static_cast<int>(prompt.size() + output.size());
  for (Token token = 0; allows && token < std::ssize(logits); ++token) {
    if (!allows(position, token)) logits[token] = -INFINITY;
  }
  if (position < sampling.suppressed_until) {
    std::vector<float> fewer = logits;
    for (const Token token : sampling.suppressed) fewer[token] = -INFINITY;
    if (std::ranges::max(fewer) > -INFINITY) logits = fewer;
  }
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const auto times = static_cast<float>(std::ranges::count(output, token));
    const auto& [repetition, presence, frequency] = distribution.penalties;
    if (times > 0 || std::ranges::contains(prompt, token)) {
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

// Pearson's statistic for these draws, in deviations above its mean. Tokens are pooled, in order, into bins that expect
// at least ten draws.
double misfit(const std::vector<Token>& draws, const std::vector<Candidate>& candidates) {
  std::map<Token, int> counts;
  for (const Token token : draws) ++counts[token];
  const double draws_per_weight = static_cast<double>(draws.size()) / total_weight(candidates);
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
  return (statistic - bins) / std::sqrt(2.0 * bins);
}

constexpr double kMostMisfit = 4;

class Sampler : public ::testing::TestWithParam<std::tuple<Device, int>> {
 protected:
  void SetUp() override {
    const auto [device, vocabulary] = GetParam();
    if (const auto why = why_unavailable(device)) GTEST_SKIP() << *why;
    logits = make_logits(vocabulary);
    make_rig();
  }

  void make_rig(const std::vector<float>& drafter_logits = {}) {
    rig.reset();
    model.emplace(logits, drafter_logits);
    rig.emplace(
        std::get<Device>(GetParam()), model->model(),
        BackendOptions{
            .max_num_seqs = kLanes, .max_num_batched_tokens = 256, .max_drafts = kMaxDrafts, .poison = Poison::kNan});
  }

  bool is_large() const { return logits.size() > 100'000; }

  // Draws for each setting, all in one batch, after `prompt` and `output`, with two steps in flight. `rules` are for
  // the first lanes, and `equip` may add to a row.
  std::vector<std::vector<Token>> draw(const std::vector<Sampling>& settings, int steps,
                                       const std::vector<Token>& output = {}, const std::vector<Allows>& rules = {},
                                       int drafts = 0, const std::function<void(Row&)>& equip = {}) {
    const int lanes = static_cast<int>(settings.size());
    for (int lane = 0; lane < lanes; ++lane) {
      rig->seat(lane, prompt, settings[lane], output).top_logprobs.reset();
      if (lane < std::ssize(rules)) (*rig)[lane].allows = rules[lane];
    }
    for (int step = 0; step < steps; ++step) {
      std::vector<Row> rows(lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        rows[lane] = step == 0 ? (*rig)[lane].prefill() : (*rig)[lane].decode(drafts);
        rows[lane].scored = {};
        if (equip) equip(rows[lane]);
      }
      rig->submit(rows);
    }
    rig->drain();
    std::vector<std::vector<Token>> drawn(lanes);
    for (int lane = 0; lane < lanes; ++lane) drawn[lane] = tokens_of((*rig)[lane].scores);
    return drawn;
  }

  // Without drafts, and then with guesses that are right but for every sixth token or so.
  void expect_reference_draws(std::vector<Sampling> settings, std::vector<Allows> rules = {}) {
    const int count = is_large() ? 4 : 60;
    rules.resize(settings.size());
    std::vector<std::vector<Token>> expected(settings.size());
    for (size_t lane = 0; lane < settings.size(); ++lane) {
      settings[lane].distribution.seed = lane;
      for (int i = 0; i < count; ++i) {
        const auto candidates = candidates_for(logits, settings[lane], prompt, expected[lane], rules[lane]);
        expected[lane].push_back(winner_of(candidates, lane, static_cast<int>(prompt.size()) + i));
      }
    }
    const auto guess = [&](Row& row) {
      const std::vector<Token>& text = expected[index_of(row.lane)];
      const int first = std::max<int>(row.position - std::ssize(prompt) - kMaxDrafts, 0);
      row.guess = {.position = static_cast<int>(prompt.size()) + first,
                   .count = std::clamp(count - first, 0, Guess::kMaxTokens)};
      for (int i = 0; i < row.guess.count; ++i) {
        const bool is_wrong = random_bits(row.position + index_of(row.lane), i) % 6 == 0;
        row.guess.tokens[i] = is_wrong ? 700 : text[first + i];
      }
    };
    for (const int drafts : {0, kMaxDrafts}) {
      auto drawn = draw(settings, count, {}, rules, drafts, guess);
      size_t total = 0;
      for (size_t lane = 0; lane < settings.size(); ++lane) {
        total += drawn[lane].size();
        drawn[lane].resize(count);
        EXPECT_EQ(drawn[lane], expected[lane]) << "setting " << lane << " with " << drafts << " drafts";
      }
      EXPECT_EQ(total > count * settings.size(), drafts > 0) << "drafts are accepted";
    }
  }

  // The output follows the target's distribution. It would not if a rejected draft were replaced by a draw from the
  // whole distribution in place of the residual one, and the same test shows that.
  void expect_target_distribution(const std::function<void(Row&)>& equip) {
    const Distribution distribution{.temperature = 1.5F, .top_k = 30};
    const std::vector<Candidate> candidates = candidates_for(logits, {distribution}, prompt, {});
    std::vector<Sampling> settings(kLanes, {distribution});
    for (int lane = 0; lane < kLanes; ++lane) settings[lane].distribution.seed = 100 + lane;
    const auto drawn = draw(settings, 75, {}, {}, 3, equip);

    std::vector<Token> right;
    std::vector<Token> wrong;
    int accepted = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      auto next = drawn[lane].begin();
      for (const headrace::Run& run : (*rig)[lane].runs) {
        for (auto* tokens : {&right, &wrong}) tokens->insert(tokens->end(), next, next + run.count);
        next += run.count;
        accepted += run.count - 1;
        if (run.count <= run.verified) wrong.back() = winner_of(candidates, 1, static_cast<int>(wrong.size()));
      }
    }
    EXPECT_GT(accepted, 200);
    EXPECT_LT(misfit(right, candidates), kMostMisfit);
    EXPECT_GT(misfit(wrong, candidates), 2 * kMostMisfit);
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

TEST_P(Sampler, MasksMatchTheReference) {
  const Token last = static_cast<Token>(logits.size()) - 1;
  const Allows half = [](int position, Token token) { return random_bits(position, token) % 2 == 0; };
  const Allows only_one = [=](int position, Token token) { return token == last - position; };
  const Allows few = [](int position, Token token) { return token == 700 || (token == 8 && position % 2 == 0); };
  expect_reference_draws(
      {
          {{.temperature = 0}},
          {{.top_k = 3}},  // An unconstrained row among the others.
          {{.temperature = 2, .top_k = 5, .penalties = {1.3F, 0.2F, 0.4F}}},
          {{.top_p = 0.7F, .min_p = 0.1F}},
          {.distribution = {.temperature = 50, .top_k = 9}, .biased = {{0, 100}}},
          {.suppressed = {700}, .suppressed_until = 30},  // Where the mask leaves no other token, it is drawn.
      },
      {half, nullptr, half, half, only_one, few});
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
    std::vector<Token> draws;
    for (const std::vector<Token>& tokens : draw(settings, is_large() ? 12 : 200)) {
      draws.append_range(tokens);
    }
    EXPECT_LT(misfit(draws, candidates_for(logits, {distribution}, prompt, {})), kMostMisfit);
  }
}

using SampledDrafts = Sampler;

TEST_P(SampledDrafts, GuessesLeaveTheDistributionAsItIs) {
  // The guess is of likely tokens. It must name the anchor, so the step in flight has to land first.
  expect_target_distribution([&](Row& row) {
    if (row.phase == Phase::kPrefill) return;
    const Sequence& sequence = (*rig)[index_of(row.lane)];
    rig->drain();
    row.position = sequence.position - row.token_count();
    row.guess = {.position = row.position, .count = 4, .tokens = {sequence.scores.back().token, 700, 0, 700}};
  });
}

TEST_P(SampledDrafts, ProposalsLeaveTheDistributionAsItIs) {
  std::vector<float> drafter_logits = logits;
  drafter_logits[700] += 3;
  drafter_logits[0] -= 3;
  make_rig(drafter_logits);
  expect_target_distribution([](Row& row) { row.proposes = 3; });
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
INSTANTIATE_TEST_SUITE_P(Cpu, SampledDrafts, Combine(Values(Device::kCpu), Values(1003)), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, SampledDrafts, Combine(Values(Device::kCuda), Values(1003)), name_of);

}  // namespace
}  // namespace headrace::testing
