// Ranks on the GPU against one rank on the CPU, without graphs. tests/e2e/test_ranks_cuda.py has those, and real NCCL.
#include <gtest/gtest.h>

#include <cstdlib>

#include "backend/shard_play.h"
#include "backend/subject.h"
#include "backend/thread_ranks.h"
#include "blocks/cost.h"
#include "blocks/shard.h"
#include "core/installation.h"

namespace headrace::testing {
namespace {

class CudaShards : public Subject {
 protected:
  static void SetUpTestSuite() {
    ::setenv("VLLM_NCCL_SO_PATH", installed_file("tests/libthread_nccl.so").c_str(), 1);
    ::setenv("HEADRACE_SHARE_GPUS", "1", 1);
  }

  // Experts are split only if there are any.
  RankLayout fitted(RankLayout layout) const {
    layout.split_experts &= count_expert_blocks(model) > 0;
    return layout;
  }

  Model model_for(const RankLayout& layout) const {
    return tiny_model(family, format, GetParam().drafter, layout.tensor);
  }

  void expect_scores_of_one_rank(std::initializer_list<RankLayout> layouts) const {
    for (const RankLayout& layout : layouts) {
      const Model whole = model_for(layout);
      const std::vector<Outcome> groups = play_ranks(device, whole, fitted(layout));
      std::vector<Outcome> expected = play_on_one_cpu(whole);
      expected.resize(layout.data);
      expect_agreement(describe(layout), judged(groups), judged(expected));
    }
  }

 private:
  // A drafter reads the target's stream, so its drafts stand for both.
  Scores judged(const std::vector<Outcome>& groups) const {
    Scores all;
    for (const Outcome& group : groups) append(all, model.drafter ? group.drafts : group.scores);
    return all;
  }

  Scores sample_scores(const Model& of) const override { return judged(play_on_one_cpu(of)); }
};

class Families : public CudaShards {};

TEST_P(Families, GiveTheLogprobsOfOneRank) {
  expect_scores_of_one_rank({{2, 1, false}, {8, 1, true}, {1, 2, true}, {4, 2, false}});
}

TEST_P(Families, IgnorePoison) {
  const RankLayout layout = fitted({2, 2, true});
  const std::vector<Outcome> clean = play_ranks(device, model_for(layout), layout, Poison::kZero);
  const std::vector<Outcome> poisoned = play_ranks(device, model_for(layout), layout, Poison::kHuge);
  for (int group = 0; group < layout.data; ++group) EXPECT_TRUE(identical(poisoned[group].scores, clean[group].scores));
}

// Between groups the tiny models send more than they need, because their routers' logits are mostly padding.
TEST_P(Families, ExchangeOnlyWhatTheLayoutNeeds) {
  constexpr int kLanes = 3;
  for (const RankLayout& layout : {RankLayout{2, 1}, {2, 2}}) {
    run_ranks(layout, [&](RankPlace place, Collectives& collectives) {
      const Model part = shard(model_for(layout), place);
      Rig rig(device, part,
              {.max_num_seqs = kLanes,
               .max_num_batched_tokens = kLanes,
               .enforce_eager = true,
               .collectives = &collectives});
      std::vector<Row> rows;
      for (int lane = 0; lane < kLanes; ++lane) rows.push_back(rig.seat(lane, random_tokens(1, lane)).prefill());
      const Traffic traffic = rig.run(rows).traffic;
      const Traffic needed = needed_traffic(part, kLanes, kLanes);
      EXPECT_EQ(traffic.collectives, needed.collectives) << describe(layout);
      EXPECT_TRUE(layout.data > 1 || traffic.bytes == needed.bytes) << traffic.bytes << " bytes, not " << needed.bytes;
    });
  }
}

class Drafters : public CudaShards {};

TEST_P(Drafters, DraftAsOneRankDoes) { expect_scores_of_one_rank({{4, 1, false}, {2, 2, true}}); }

Case drafting(Family family, DrafterKind drafter) { return {Device::kCuda, family, WeightFormat::kBFloat16, drafter}; }

using enum Family;
using enum DrafterKind;

INSTANTIATE_TEST_SUITE_P(Cuda, Families, ::testing::ValuesIn(published_cases(Device::kCuda)), name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, Drafters,
                         ::testing::Values(drafting(kGated, kMtp), drafting(kKimiK2, kLatentMtp),
                                           drafting(kLlama4, kEagle), drafting(kKimiK2, kLatentEagle),
                                           drafting(kHybrid, kDflash), drafting(kGated, kDspark),
                                           drafting(kKimiK3, kLatentDspark)),
                         name_of_case);

}  // namespace
}  // namespace headrace::testing
