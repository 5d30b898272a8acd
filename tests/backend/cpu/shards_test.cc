// CPU ranks against one rank.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "backend/arena.h"
#include "backend/shard_play.h"
#include "backend/subject.h"
#include "backend/thread_ranks.h"
#include "blocks/cost.h"
#include "blocks/shard.h"

namespace headrace::testing {
namespace {

constexpr int kMostMembers = 4;
constexpr int kLanes = 3;

const std::vector<RankLayout> kExpertLayouts = {{2, 1, false}, {2, 1, true}, {4, 1, false}, {4, 1, true},
                                                {1, 2, false}, {1, 2, true}, {2, 2, false}, {2, 2, true}};

double largest_error(const Scores& actual, const Scores& expected) {
  if (tokens_of(actual) != tokens_of(expected)) return INFINITY;
  double largest = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!actual[i].finite) return INFINITY;
    largest = std::max<double>(largest, std::abs(actual[i].logprob - expected[i].logprob));
  }
  return largest;
}

class Shards : public ::testing::TestWithParam<Case> {
 protected:
  static Model model_in(WeightFormat format) {
    return tiny_model(GetParam().family, format, GetParam().drafter, kMostMembers);
  }

  // In fp32 only the order of sums differs.
  void expect_logprobs_of_one_rank(std::vector<RankLayout> layouts) const {
    constexpr double kTolerance = 1e-4;
    if (count_expert_blocks(model) == 0) std::erase_if(layouts, std::mem_fn(&RankLayout::split_experts));
    const std::vector<Outcome> expected = play_on_one_cpu(model);
    for (const RankLayout& layout : layouts) {
      SCOPED_TRACE(describe(layout));
      const std::vector<Outcome> groups = play_ranks(Device::kCpu, model, layout);
      for (int group = 0; group < layout.data; ++group) {
        EXPECT_LT(largest_error(groups[group].scores, expected[group].scores), kTolerance);
        EXPECT_LT(largest_error(groups[group].drafts, expected[group].drafts), kTolerance);
        EXPECT_EQ(groups[group].drafts.empty(), !model.drafter);
      }
    }
  }

  Model model = model_in(GetParam().format);
};

class Families : public Shards {};

TEST_P(Families, GiveTheLogprobsOfOneRankInEveryLayout) { expect_logprobs_of_one_rank(kExpertLayouts); }

TEST_P(Families, IgnorePoison) {
  const RankLayout layout{2, 2, count_expert_blocks(model) > 0};
  const std::vector<Outcome> clean = play_ranks(Device::kCpu, model, layout, Poison::kZero);
  const std::vector<Outcome> poisoned = play_ranks(Device::kCpu, model, layout, Poison::kHuge);
  for (int group = 0; group < layout.data; ++group) EXPECT_TRUE(identical(poisoned[group].scores, clean[group].scores));
}

TEST_P(Families, ExchangeOnlyWhatTheLayoutNeeds) {
  for (const RankLayout& layout : {RankLayout{2, 1}, {1, 2}, {2, 2, count_expert_blocks(model) > 0}}) {
    run_ranks(layout, [&](RankPlace place, Collectives& collectives) {
      const Model part = shard(model, place);
      Rig rig(Device::kCpu, part,
              {.max_num_seqs = kLanes, .collectives = &collectives, .ranks_on_host = layout.ranks()});
      std::vector<Row> rows;
      for (int lane = 0; lane < kLanes; ++lane) rows.push_back(rig.seat(lane, random_tokens(1, lane)).prefill());
      const Traffic traffic = rig.run(rows).traffic;
      const Traffic needed = needed_traffic(part, kLanes, kLanes);
      EXPECT_EQ(traffic.collectives, needed.collectives) << describe(layout);
      EXPECT_EQ(traffic.bytes, needed.bytes) << describe(layout);
    });
  }
}

class Drafters : public Shards {};

TEST_P(Drafters, DraftAsOneRankDoes) { expect_logprobs_of_one_rank({{4, 1, false}, {2, 2, true}}); }

class Formats : public Shards {};

// Each side has the error of rounding its activations, and the format's error against fp32 adds that of the weights.
TEST_P(Formats, DifferFromOneRankByLessThanFromFp32) {
  const std::vector<Outcome> expected = play_on_one_cpu(model);
  const std::vector<Outcome> exact = play_on_one_cpu(model_in(WeightFormat::kFloat32));
  for (const RankLayout& layout : {RankLayout{4, 1, true}, {2, 2, false}}) {
    const std::vector<Outcome> groups = play_ranks(Device::kCpu, model, layout);
    for (int group = 0; group < layout.data; ++group) {
      EXPECT_LT(mean_error(groups[group].scores, expected[group].scores, model),
                mean_error(expected[group].scores, exact[group].scores, model))
          << describe(layout);
    }
  }
}

Case on_cpu(Family family, WeightFormat format = WeightFormat::kFloat32) { return {Device::kCpu, family, format}; }
Case on_cpu(Family family, DrafterKind drafter) { return {Device::kCpu, family, WeightFormat::kFloat32, drafter}; }

using enum Family;
using enum DrafterKind;
using enum WeightFormat;
using ::testing::Values;

INSTANTIATE_TEST_SUITE_P(Shards, Families,
                         Values(on_cpu(kDense), on_cpu(kHybrid), on_cpu(kGated), on_cpu(kKimiK3), on_cpu(kKimiK2),
                                on_cpu(kLlama4)),
                         name_of_case);
INSTANTIATE_TEST_SUITE_P(Shards, Drafters,
                         Values(on_cpu(kGated, kMtp), on_cpu(kKimiK2, kLatentMtp), on_cpu(kLlama4, kEagle),
                                on_cpu(kKimiK2, kLatentEagle), on_cpu(kHybrid, kDflash), on_cpu(kGated, kDspark),
                                on_cpu(kKimiK3, kLatentDspark)),
                         name_of_case);
INSTANTIATE_TEST_SUITE_P(Shards, Formats,
                         Values(on_cpu(kGated, kBFloat16), on_cpu(kHybrid, kFp8Block), on_cpu(kKimiK3, kMxfp4),
                                on_cpu(kKimiK2, kInt4), on_cpu(kLlama4, kFp8Channel)),
                         name_of_case);

TEST(SharedCapacity, IsThatOfTheRankWithTheLeastRoom) {
  const Model model = tiny_model(kHybrid, kBFloat16);
  run_ranks({2, 2}, [&](RankPlace place, Collectives& collectives) {
    const Model part = shard(model, place);
    const int64_t pages = place.rank == 3 ? 20 : 50;
    const MemoryBudget budget{.available_bytes = pages * lay_out_cache(part).page_bytes + place.rank,
                              .weight_bytes = place.rank};
    const Capacity capacity = plan_capacity(part, {.collectives = &collectives}, budget);
    EXPECT_EQ(capacity.pages, 20);
    EXPECT_EQ(capacity.weight_bytes, place.rank);
  });
}

}  // namespace
}  // namespace headrace::testing
