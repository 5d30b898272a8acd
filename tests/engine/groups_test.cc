#include "engine/groups.h"

#include <gmock/gmock.h>

#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "engine/fake_backend.h"
#include "engine/transcripts.h"

namespace headrace {
namespace {

using testing::ElementsAre;

constexpr int kGroups = 3;
constexpr int kLanes = 8;
constexpr int kPrefixTokens = 60;

class GroupsTest : public testing::Test {
 protected:
  GroupsTest() {
    const BackendOptions options{
        .max_num_seqs = kLanes, .max_num_batched_tokens = 32, .pages = 400, .max_drafts = kMaxDrafts};
    std::vector<std::unique_ptr<Backend>> backends;
    for (int group = 0; group < kGroups; ++group) {
      auto backend = std::make_unique<FakeBackend>(options, 4, 1);
      fakes_.push_back(backend.get());
      backends.push_back(std::move(backend));
    }
    groups_.emplace(std::move(backends), options, Speculation{.max_drafts = 3, .adaptive = false}, Scheduling{});
  }

  SequenceId add(const Generation& generation) {
    const SequenceId id{generations_.size()};
    groups_->add(id, generations_.emplace_back(generation));
    return id;
  }

  void step() {
    groups_->launch_steps();
    for (const FakeBackend* fake : fakes_) EXPECT_EQ(fake->steps_in_flight(), fakes_[0]->steps_in_flight());
    if (groups_->in_flight()) transcripts_.record(groups_->collect_step());
  }

  // Runs to the end, and says of each group whether it had any work on the way.
  std::vector<bool> finish() {
    std::vector<int64_t> before;
    before.reserve(kGroups);
    for (const FakeBackend* fake : fakes_) before.push_back(fake->tokens_run());
    for (int steps = 0; steps < 10'000 && !groups_->idle(); ++steps) step();
    for (uint64_t id = 0; id < generations_.size(); ++id)
      transcripts_.expect_baseline(SequenceId{id}, generations_[id]);
    EXPECT_EQ(groups_->stats().pages_in_use, 0);
    std::vector<bool> worked(kGroups);
    for (int group = 0; group < kGroups; ++group) worked[group] = fakes_[group]->tokens_run() > before[group];
    return worked;
  }

  // Leaves a prompt in that group's cache, and returns a generation that repeats it.
  Generation cache_in(int group, int length = kPrefixTokens) {
    Generation generation = make_generation(length, 2);
    generation.group = group;
    add(generation);
    finish();
    generation.group.reset();
    return generation;
  }

  bool hit(SequenceId id) const { return transcripts_.reply(id).cached_tokens > 0; }
  EngineStats stats() const { return groups_->stats(); }

 private:
  std::vector<FakeBackend*> fakes_;
  std::optional<Groups> groups_;
  std::vector<Generation> generations_;
  Transcripts transcripts_;
};

TEST_F(GroupsTest, ASequenceGoesToTheGroupWithMostOfItsPrompt) {
  cache_in(0);
  const SequenceId id = add(cache_in(2, 2 * kPrefixTokens));
  EXPECT_THAT(finish(), ElementsAre(false, false, true));
  EXPECT_TRUE(hit(id));
}

TEST_F(GroupsTest, AnotherTenantsPrefixAttractsNothing) {
  Generation generation = cache_in(0);
  generation.cache_salt = "other";
  const SequenceId id = add(generation);
  EXPECT_THAT(finish(), ElementsAre(false, true, false));
  EXPECT_FALSE(hit(id));
}

TEST_F(GroupsTest, AnOverloadedGroupLosesItsClaim) {
  const Generation generation = cache_in(1);
  for (int count = 0; count < 5; ++count) add(generation);
  EXPECT_THAT(finish(), ElementsAre(false, true, false));
  for (int count = 0; count < 7; ++count) add(generation);
  EXPECT_THAT(finish(), ElementsAre(true, true, true));
}

TEST_F(GroupsTest, AGroupThatIsAskedForOutranksThePrefix) {
  Generation generation = cache_in(1);
  generation.group = 0;
  add(generation);
  EXPECT_THAT(finish(), ElementsAre(true, false, false));
}

TEST_F(GroupsTest, TheChoicesOfAPromptStayTogether) {
  for (int choice = 0; choice < 2 * kLanes; ++choice) {
    Generation generation = make_generation(10, 2);
    generation.is_further_choice = choice > 0;
    add(generation);
  }
  EXPECT_THAT(finish(), ElementsAre(true, false, false));
}

TEST_F(GroupsTest, DecodingStepsCountWhileTheFirstGroupIdles) {
  cache_in(2);
  EXPECT_EQ(stats().decode_steps, 1);
}

TEST_F(GroupsTest, RandomWorkloadsEqualTheirBaselines) {
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int count = 0; count < 300; ++count) {
    Generation generation = make_generation(1 + below(150), below(40), below(10));
    if (below(3) == 0) generation.constraint = std::make_shared<FakeConstraint>(FakeConstraint::Rule{below(30)});
    add(generation);
    for (int steps = below(4) == 0 ? below(40) : 0; steps > 0; --steps) step();
  }
  finish();
  EXPECT_GT(stats().cache_hits, 0);
  EXPECT_GT(stats().drafts.verified, 0);
}

}  // namespace
}  // namespace headrace
