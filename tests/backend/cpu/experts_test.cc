// The routers, and the routed experts in both layouts of their input.
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/routed_experts.h"
#include "backend/cpu/layers/router.h"
#include "backend/rig.h"

namespace headrace::cpu {
namespace {

using ::testing::ElementsAre;
using testing::Family;

std::vector<int> picked(const Experts& block, std::vector<float> logits) {
  std::vector<Pick> picks(block.active);
  Router(block).pick(logits.data(), picks);
  std::vector<int> experts(picks.size());
  std::ranges::transform(picks, experts.begin(), &Pick::expert);
  return experts;
}

Experts grouped_router() {
  return {.router = {.rows = 8},
          .selection_bias = Weight{.rows = 1, .cols = 8, .values = RandomValues{0, -2, 0}},
          .active = 3,
          .groups = 4,
          .active_groups = 2};
}

TEST(Router, PicksOnlyFromTheGroupsWithTheBestPairs) {
  EXPECT_THAT(picked(grouped_router(), {9, -9, 1, 2, -1, 0, 3, 1}), ElementsAre(6, 3, 2));
  EXPECT_THAT(picked(grouped_router(), std::vector<float>(8, 1)), ElementsAre(0, 1, 2));
}

TEST(Router, TellsApartLogitsWhoseSigmoidsAreEqual) {
  EXPECT_THAT(picked({.router = {.rows = 3}, .active = 1}, {30, 40, 35}), ElementsAre(1));
}

TEST(Router, PicksDistinctValidExpertsForAnyBits) {
  constexpr float kOdd[] = {NAN, INFINITY, -INFINITY, 0, 3e38F};
  const Experts softmax{.router = {.rows = 8}, .scoring = Experts::Scoring::kSoftmax, .active = 3};
  for (const Experts& block : {grouped_router(), softmax, Experts{.router = {.rows = 8}, .active = 3}}) {
    for (int seed = 0; seed < 500; ++seed) {
      std::vector<float> logits(8);
      for (int i = 0; i < 8; ++i) logits[i] = kOdd[random_bits(seed, i) % (1 + seed % std::size(kOdd))];
      std::vector<int> experts = picked(block, logits);
      std::ranges::sort(experts);
      ASSERT_TRUE(experts[0] >= 0 && experts[0] < experts[1] && experts[1] < experts[2] && experts[2] < 8) << seed;
    }
  }
}

constexpr int kManyTokens = 700;  // Each expert then has more than one task's rows.
constexpr int kPicked = 7;        // The last expert gets no token.

using Values = std::vector<float>;

std::vector<uint32_t> bits_of(const Values& values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float value) { return std::bit_cast<uint32_t>(value); });
  return bits;
}

// Token 1 is all zero, and token 2 has an outlier.
float input(int token, int channel) {
  if (token == 1) return 0;
  return token == 2 && channel == 5 ? 1000 : 2 * random_unit(token + 1, channel) - 1;
}

std::vector<Pick> picks_for(int tokens, int active) {
  std::vector<Pick> picks(tokens * active);
  for (int i = 0; i < std::ssize(picks); ++i) picks[i] = {3 * i % kPicked, 0.1F + random_unit(3, i)};
  return picks;
}

enum class Layout : uint8_t { kTokenMajor, kBatched };

// One rank's experts. Its inputs and outputs lie in the scratch too, so whatever fills that fills their unused rows.
class Rank {
 public:
  Rank(const Experts& block, DType activations)
      : block_(block),
        width_(block.routed.front().gate.cols),
        weights_(activations),
        experts_(block, kManyTokens * block.active, weights_, plan_),
        in_(plan_.add(std::ssize(block.routed) * kManyTokens, width_)),
        out_(plan_.add(std::ssize(block.routed) * kManyTokens, width_)) {
    weights_.load(executor_.pool(), false, {});
    executor_.allocate(plan_.bytes());
  }

  void fill(Poison poison) { std::ranges::fill(executor_.scratch(), static_cast<std::byte>(poison)); }

  // The weighted sums, [token][channel].
  Values run(Layout layout, int tokens) {
    const std::vector<Pick> picks = picks_for(tokens, block_.active);
    Values sums(tokens * width_);
    if (layout == Layout::kBatched) {
      dispatch_and_combine(picks, {sums.data(), width_});
    } else {
      for (int token = 0; token < tokens; ++token) write_input(token, token);
      experts_.add_token_major(executor_.rows(in_), picks, {sums.data(), width_}, executor_);
    }
    return sums;
  }

 private:
  void write_input(int token, int row) {
    for (int i = 0; i < width_; ++i) executor_.rows(in_)[row][i] = input(token, i);
  }

  void dispatch_and_combine(std::span<const Pick> picks, Rows sums) {
    std::vector<int> counts(block_.routed.size());
    std::vector<std::pair<int, int>> sent;  // A pick and its row.
    Values weights(counts.size() * kManyTokens, NAN);
    for (int i = 0; i < std::ssize(picks); ++i) {
      const int index = block_.held_index(picks[i].expert);
      if (index == Experts::kNotHeld) continue;
      const int row = index * kManyTokens + counts[index]++;
      write_input(i / block_.active, row);
      weights[row] = picks[i].weight;
      sent.emplace_back(i, row);
    }
    const Rows out = executor_.rows(out_);
    experts_.run_batched(
        {executor_.rows(in_), out, kManyTokens, counts, block_.scales_input ? weights.data() : nullptr}, executor_);
    for (const auto& [i, row] : sent) {
      add_scaled({out[row], static_cast<size_t>(width_)}, block_.scales_input ? 1 : weights[row],
                 sums[i / block_.active]);
    }
  }

  const Experts& block_;
  int width_;
  Executor executor_{2};
  WeightStore weights_;
  ScratchPlan plan_;
  RoutedExperts experts_;
  Buffer in_, out_;
};

std::vector<double> times(const Weight& weight, const std::vector<double>& x) {
  const Values values = read_vector(weight);
  std::vector<double> y(weight.rows);
  for (int row = 0; row < weight.rows; ++row) {
    y[row] = std::inner_product(x.begin(), x.end(), &values[row * weight.cols], 0.0);
  }
  return y;
}

// The definition of one expert's weighted result, in double precision.
std::vector<double> contribution(const Experts& block, int token, Pick pick) {
  const GatedMlp& mlp = block.routed[pick.expert];
  std::vector<double> x(mlp.gate.cols);
  for (int i = 0; i < mlp.gate.cols; ++i) x[i] = input(token, i) * (block.scales_input ? pick.weight : 1.0);
  const std::vector<double> gate = times(mlp.gate, x);
  std::vector<double> up = times(mlp.up, x);
  const auto limited = [&](double value, float Situ::* limit) {
    return mlp.situ ? (*mlp.situ).*limit * std::tanh(value / (*mlp.situ).*limit) : value;
  };
  for (size_t i = 0; i < up.size(); ++i) {
    up[i] = limited(gate[i], &Situ::gate_limit) / (1 + std::exp(-gate[i])) * limited(up[i], &Situ::up_limit);
    if (!block.scales_input) up[i] *= pick.weight;
  }
  return times(mlp.down, up);
}

class Routed : public ::testing::TestWithParam<std::pair<Family, WeightFormat>> {
 protected:
  Routed() {
    Model model = testing::tiny_model(GetParam().first, GetParam().second);
    whole = *testing::expert_blocks(model).front();
    // Block FP8 is rounded while loading unless it is stored, and the definition needs the same values.
    for (GatedMlp& expert : whole.routed) {
      if (expert.gate.format == WeightFormat::kFp8Block) scales.set(expert, 1e-3F);
    }
    scales.degenerate(whole);
  }

  testing::StoredScales scales;
  Experts whole;
};

TEST_P(Routed, NoBitDependsOnTheWorkspaceTheLayoutOrAnEarlierBatch) {
  const Experts part = testing::holding(whole, {7, 4, 0, 1, 5});
  Rank rank(part, DType::kBFloat16);
  rank.fill(Poison::kZero);
  const Values expected = rank.run(Layout::kTokenMajor, kManyTokens);
  ASSERT_TRUE(std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }));
  ASSERT_GT(std::ranges::max(expected), 0.01F);

  for (const Layout layout : {Layout::kTokenMajor, Layout::kBatched}) {
    for (const Poison poison : {Poison::kZero, Poison::kNan, Poison::kHuge}) {
      // The small batches run in a fresh workspace, and then in what the large one leaves.
      rank.fill(poison);
      for (const int tokens : {0, 1, 5, kManyTokens, 5, 1, 0}) {
        const Values first(expected.begin(), expected.begin() + expected.size() / kManyTokens * tokens);
        ASSERT_TRUE(bits_of(rank.run(layout, tokens)) == bits_of(first))
            << tokens << " tokens, layout " << static_cast<int>(layout) << ", poison " << static_cast<int>(poison);
      }
    }
  }
}

TEST_P(Routed, TheRanksPartsAddUpToTheDefinition) {
  constexpr int kTokens = 10;
  const int width = whole.routed.front().gate.cols;
  std::vector<double> expected(kTokens * width);
  const std::vector<Pick> picks = picks_for(kTokens, whole.active);
  for (int i = 0; i < std::ssize(picks); ++i) {
    double* sum = &expected[i / whole.active * width];
    for (const double value : contribution(whole, i / whole.active, picks[i])) *sum++ += value;
  }

  using Shares = std::vector<std::vector<int>>;
  for (const Shares& shares : {Shares{{0, 1, 2, 3, 4, 5, 6, 7}}, Shares{{6, 0, 3}, {7}, {1, 2, 4, 5}}}) {
    Values total(expected.size());
    for (const std::vector<int>& share : shares) {
      const Experts part = testing::holding(whole, share);
      Rank rank(part, DType::kFloat32);
      rank.fill(Poison::kNan);
      add_scaled(rank.run(Layout::kTokenMajor, kTokens), 1, total.data());
    }
    for (int i = 0; i < std::ssize(total); ++i) {
      const auto [least, most] = std::ranges::minmax(std::span(&expected[i / width * width], width));
      ASSERT_NEAR(total[i], expected[i], 1e-5 * (most - least) + 1e-30) << "token " << i / width;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, Routed,
                         ::testing::Values(std::pair(Family::kKimiK3, WeightFormat::kMxfp4),
                                           std::pair(Family::kKimiK2, WeightFormat::kInt4),
                                           std::pair(Family::kKimiK2, WeightFormat::kFp8Block),
                                           std::pair(Family::kLlama4, WeightFormat::kFp8Channel),
                                           std::pair(Family::kLlama4, WeightFormat::kFloat32)));

}  // namespace
}  // namespace headrace::cpu
