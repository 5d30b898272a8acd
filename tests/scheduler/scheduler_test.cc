// The scheduler's policy. That its plans give the right tokens is tested with the engine, over a fake back end.
#include "scheduler/scheduler.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "scheduler/page_arena.h"
#include "scheduler/step_budget.h"

namespace headrace {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Pages hold four tokens, and a state slot is one page.
class Rig {
 public:
  Rig(int lanes, int step_tokens, int pages, std::optional<ChunkLayout> chunks = {})
      : scheduler({lanes, step_tokens, pages, {.page_tokens = 4, .state_pages = 1, .chunks = chunks}}) {}

  SequenceId add(int prompt_length, int max_tokens, int priority = 0) {
    scheduler.add(SequenceId{next_id_},
                  {.prompt = std::vector<Token>(prompt_length), .max_tokens = max_tokens, .priority = priority});
    return SequenceId{next_id_++};
  }

  // Spells a row as "decode P" or "prefill P+N": its position and its number of tokens.
  std::vector<std::string> plan() {
    std::vector<std::string> rows;
    StepResult result;
    Plan plan = scheduler.plan();
    scheduler.add_drafts(plan, std::vector(plan.rows.size(), DraftWish{.drafts = wished_drafts}));
    for (const Row& row : plan.rows) {
      rows.push_back(row.phase == Phase::kDecode ? fmt::format("decode {}", row.position)
                                                 : fmt::format("prefill {}+{}", row.position, row.token_count()));
      if (row.drafts > 0) rows.back() += fmt::format(" with {} drafts", row.drafts);
      if (!row.draws) continue;
      result.runs.push_back({.count = 1});
      result.drawn.emplace_back();
    }
    if (!rows.empty()) results_.push_back(result);
    return rows;
  }

  size_t land() {
    const size_t rows = scheduler.land(results_.front()).size();
    results_.pop_front();
    return rows;
  }

  std::vector<std::string> step() {
    std::vector<std::string> rows = plan();
    land();
    return rows;
  }

  Scheduler scheduler;
  int wished_drafts = 0;  // All are rejected.

 private:
  uint64_t next_id_ = 0;
  std::deque<StepResult> results_;
};

TEST(PageArena, ASharedPageIsFreedByItsLastHolderAndAvailableOnceOnlyTheCacheHasIt) {
  PageArena arena(3);
  PageList first(arena);
  EXPECT_FALSE(first.grow_to(4));
  EXPECT_THAT(first.pages(), ElementsAre(Page{2}, Page{1}, Page{0}));
  PageList cached(arena, Hold::kCached, first.pages().first(2));
  first.truncate(1);
  EXPECT_EQ(arena.free_pages(), 1);
  EXPECT_EQ(arena.available_pages(), 2);
  cached.truncate(0);
  EXPECT_EQ(arena.free_pages(), 2);
}

TEST(Scheduler, TheOldestPromptGetsHalfOfWhatDecodingLeavesAndTheShortestTheRest) {
  Rig rig(4, 7, 100);
  rig.add(1, 9);
  rig.step();
  rig.add(20, 9);
  rig.add(8, 9);
  rig.add(2, 9);
  EXPECT_THAT(rig.step(), ElementsAre("decode 1", "prefill 0+3", "prefill 0+1", "prefill 0+2"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 2", "decode 2", "prefill 3+3", "prefill 1+2"));
}

TEST(Scheduler, AStepShrinksAsTheContextGrowsAndMostWhileOthersDecode) {
  const auto tokens = [](int position, bool others_decode) {
    const Reading reading{.position = position, .remaining = 1 << 20, .row_limit = 1 << 20};
    return share_budget({.tokens = 800, .doubling_context = 1000, .others_decode = others_decode}, {&reading, 1})[0];
  };
  EXPECT_EQ(tokens(1000, true), 800);
  EXPECT_EQ(tokens(4000, true), 200);
  EXPECT_EQ(tokens(900'000, true), 100);
  EXPECT_EQ(tokens(8000, false), 800);
  EXPECT_EQ(tokens(32'000, false), 200);
}

TEST(Scheduler, AHigherPriorityGoesFirstAndTakesTheSeatOfALowerOne) {
  Rig rig(2, 100, 100);
  rig.add(1, 9, 5);
  rig.add(2, 9);
  rig.add(3, 9);
  EXPECT_THAT(rig.plan(), ElementsAre("prefill 0+2", "prefill 0+3"));
  rig.add(4, 1, -1);
  EXPECT_THAT(rig.plan(), IsEmpty());
  rig.land();
  EXPECT_THAT(rig.step(), ElementsAre("decode 2", "prefill 0+4"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 3", "prefill 0+4"));
  EXPECT_EQ(rig.scheduler.preemptions(), 1);
}

TEST(Scheduler, RunsAsManyAsLanesAndPagesAllow) {
  for (const auto& [lanes, pages, running] : {std::tuple{3, 100, 3}, {8, 12, 4}, {8, 11, 3}}) {
    Rig rig(lanes, 100, pages);
    for (int count = 0; count < 6; ++count) rig.add(5, 2);
    EXPECT_EQ(std::ssize(rig.plan()), running);
    EXPECT_EQ(rig.scheduler.used_pages(), 3 * running) << "a sequence that waits holds nothing";
  }
}

TEST(Scheduler, SmallSequencesOvertakeALargeOneButLeaveItRoom) {
  for (const auto& [large, overtakers] : {std::pair{100, 2}, {112, 1}, {120, 0}}) {
    Rig rig(8, 1000, 32);
    rig.add(40, 2);
    rig.add(large, 1);
    for (int count = 0; count < 4; ++count) rig.add(1, 3);
    EXPECT_EQ(std::ssize(rig.step()), 1 + overtakers);
    rig.step();
    EXPECT_THAT(rig.step(), testing::Contains(fmt::format("prefill 0+{}", large)));
  }
}

TEST(Scheduler, PreemptsTheYoungestOnceNoStepIsInFlightAndRecomputesIt) {
  Rig rig(4, 100, 4);
  rig.add(4, 2);
  rig.add(2, 5);
  EXPECT_THAT(rig.plan(), ElementsAre("prefill 0+4", "prefill 0+2"));
  EXPECT_THAT(rig.plan(), IsEmpty());
  EXPECT_EQ(rig.scheduler.preemptions(), 0);
  rig.land();
  EXPECT_THAT(rig.step(), ElementsAre("decode 4"));
  EXPECT_EQ(rig.scheduler.preemptions(), 1);
  EXPECT_THAT(rig.step(), ElementsAre("prefill 0+3"));
}

TEST(Scheduler, TheYoungestSitsOutAndKeepsItsCaches) {
  Rig rig(4, 100, 4);
  rig.add(2, 2);
  rig.add(4, 5);
  rig.step();
  EXPECT_THAT(rig.step(), ElementsAre("decode 2"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 4"));
  EXPECT_EQ(rig.scheduler.preemptions(), 0);
}

TEST(Scheduler, ASeatIsHeldUntilItsLastStepLands) {
  Rig rig(1, 100, 10);
  const SequenceId id = rig.add(2, 9);
  rig.plan();
  rig.plan();
  rig.scheduler.remove(id);
  rig.add(3, 1);
  for (int steps = 0; steps < 2; ++steps) {
    EXPECT_EQ(rig.scheduler.used_pages(), 2);
    EXPECT_THAT(rig.plan(), IsEmpty());
    EXPECT_EQ(rig.land(), 0) << "a removed sequence has no results";
  }
  EXPECT_THAT(rig.step(), ElementsAre("prefill 0+3"));
  EXPECT_TRUE(rig.scheduler.idle());
}

constexpr ChunkLayout kChunksOfThreePages{.tokens = 6, .page_tokens = 2};

TEST(Scheduler, ARowStopsAtTheEdgeOfAnAttentionChunk) {
  Rig rig(4, 100, 100, kChunksOfThreePages);
  rig.add(6, 9);
  rig.add(13, 9);
  EXPECT_THAT(rig.step(), ElementsAre("prefill 0+6", "prefill 0+6"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 6", "prefill 6+6"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 7", "prefill 12+1"));
}

TEST(Scheduler, AChunksSparePagesAreFreeOnceTheNextBegins) {
  Rig rig(4, 100, 1 + 2 + 3 + 1, kChunksOfThreePages);
  rig.add(5, 3);
  rig.add(1, 1);
  EXPECT_THAT(rig.step(), ElementsAre("prefill 0+5"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 5"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 6", "prefill 0+1"));
}

TEST(Scheduler, DraftsTakeTheBudgetThatPrefillLeaves) {
  Rig rig(4, 6, 100);
  rig.wished_drafts = 3;
  rig.add(2, 20);
  rig.add(12, 20);
  rig.step();
  EXPECT_THAT(rig.step(), ElementsAre("decode 2", "prefill 4+5"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 3 with 2 drafts", "prefill 9+3"));
  EXPECT_THAT(rig.step(), ElementsAre("decode 4 with 3 drafts", "decode 12 with 1 drafts"));
}

TEST(Scheduler, DraftsInFlightCountAsAcceptedUpToTheLengthLimit) {
  Rig rig(4, 100, 100);
  rig.wished_drafts = 3;
  rig.add(2, 7);
  rig.step();
  EXPECT_THAT(rig.plan(), ElementsAre("decode 2 with 3 drafts"));
  EXPECT_THAT(rig.plan(), ElementsAre("decode 6 with 1 drafts"));
  rig.land();
  EXPECT_THAT(rig.plan(), ElementsAre("decode 5 with 2 drafts"));
}

TEST(Scheduler, DraftsStopShortOfAChunksEndSoThatNoRowSitsOut) {
  Rig rig(4, 100, 100, kChunksOfThreePages);
  rig.wished_drafts = 7;
  rig.add(3, 20);
  rig.step();
  EXPECT_THAT(rig.plan(), ElementsAre("decode 3 with 1 drafts"));
  for (const auto* row : {"decode 5", "decode 5", "decode 6 with 4 drafts"}) {
    EXPECT_THAT(rig.plan(), ElementsAre(row));
    rig.land();
  }
}

TEST(Scheduler, DraftsGiveTheirPagesBackBeforeAnyoneIsPreempted) {
  Rig rig(4, 100, 3 * 2 + 1);
  rig.add(1, 15);
  rig.add(3, 5);
  rig.add(1, 5);
  rig.step();
  rig.wished_drafts = 7;
  EXPECT_THAT(rig.step(), ElementsAre("decode 1 with 6 drafts", "decode 3", "decode 1 with 2 drafts"));
  rig.wished_drafts = 0;
  EXPECT_THAT(rig.step(), ElementsAre("decode 2", "decode 4", "decode 2"));
  EXPECT_EQ(rig.scheduler.preemptions(), 0);
}

}  // namespace
}  // namespace headrace
