// The prefix cache, through a pipeline over the fake back end. Rig::finish() compares every reply with its baseline.
#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "engine/fake_backend.h"
#include "engine/pipeline_rig.h"
#include "engine/random_workload.h"
#include "engine/transcripts.h"

namespace headrace {
namespace {

constexpr int kSpacing = 2;
constexpr Pool kHybrid{.step_tokens = 32, .pages = 200, .caching = CachePolicy{.spacing = kSpacing}};

Pool plain(Pool pool) {
  pool.state_pages = 0;
  return pool;
}

Pool chunked(Pool pool) {
  pool.state_pages = 0;
  pool.chunks = {.tokens = 14, .page_tokens = 3};
  return pool;
}

int cached_tokens(Rig& rig, const Generation& generation) {
  const SequenceId id = rig.add(generation);
  rig.finish();
  return rig.reply(id).cached_tokens;
}

TEST(PrefixCache, ARepeatedPromptOfAnyLengthRunsOnlyItsEnd) {
  for (const Pool& pool : {kHybrid, plain(kHybrid), chunked(kHybrid)}) {
    for (int length = 6; length < 45; ++length) {
      Rig rig(pool);
      const Generation generation = make_generation(length, length % 3);
      EXPECT_EQ(cached_tokens(rig, generation), 0);
      const int64_t cold = rig.backend().tokens_run();
      const int cached = cached_tokens(rig, generation);
      EXPECT_GE(cached, length - 1 - kSpacing);
      EXPECT_EQ(rig.backend().tokens_run(), 2 * cold - cached);
      EXPECT_EQ(rig.stats().cache_hits, cached);
      EXPECT_EQ(rig.stats().cache_queries, 2 * length);
    }
  }
}

TEST(PrefixCache, ATurnGoesOnFromTheEndOfTheReplyHoweverItEnded) {
  for (const Pool& pool : {kHybrid, plain(kHybrid), chunked(kHybrid)}) {
    for (int seed = 0; seed < 40; ++seed) {
      Rig rig(pool, seed % 2 == 0 ? std::nullopt : std::optional(Script{.seed = seed}));
      Generation turn = make_generation(9, 12, seed);
      for (int count = 0, known = 0; count < 5; ++count) {
        turn.stop_tokens.clear();
        if (count % 2 == 0) turn.stop_tokens = {baseline(turn).tokens[8].token};
        const int cached = cached_tokens(rig, turn);
        EXPECT_LE(known - cached, 1 + 2 * kSpacing);
        turn = with_reply(turn);
        known = static_cast<int>(turn.prompt.size());
        turn = branch(turn, known, 7, count);
      }
    }
  }
}

TEST(PrefixCache, AReplyThatComesBackChangedIsReusedUpToNearTheChange) {
  for (const Pool& pool : {kHybrid, chunked(kHybrid)}) {
    for (int kept = 20; kept < 60; ++kept) {
      Rig rig(pool, kept % 2 == 0 ? std::nullopt : std::optional(Script{.seed = kept}));
      const Generation generation = make_generation(9, 60);
      cached_tokens(rig, generation);
      const int drafts = kept % 2 == 0 ? 0 : 2 * kMaxDrafts;
      EXPECT_LE(kept - cached_tokens(rig, branch(with_reply(generation), kept, 5, 0)), 3 * kSpacing + drafts);
    }
  }
}

TEST(PrefixCache, AReplyHasItsCheckpointsWhileOthersWaitForALane) {
  Pool pool = kHybrid;
  pool.lanes = 1;
  Rig rig(pool);
  const Generation generation = make_generation(9, 60);
  rig.add(generation);
  cached_tokens(rig, make_generation(9, 1, 1));
  EXPECT_LE(50 - cached_tokens(rig, branch(with_reply(generation), 50, 5, 0)), 3 * kSpacing);
}

TEST(PrefixCache, AnEditedMessageGoesOnFromItsBoundary) {
  Rig rig(kHybrid);
  Generation generation = make_generation(70, 2);
  generation.boundaries = {0, 11, 20, 33, 50, 69};
  cached_tokens(rig, generation);
  for (const int boundary : {50, 33, 11})
    EXPECT_EQ(cached_tokens(rig, branch(generation, boundary + 4, 40, 1)), boundary);
}

TEST(PrefixCache, AForkIsKeptOnceItIsSeenTwiceAndNeedsNoKeepingWithoutState) {
  const Generation generation = make_generation(60, 2);
  for (const Pool& pool : {kHybrid, plain(kHybrid)}) {
    Rig rig(pool);
    cached_tokens(rig, generation);
    EXPECT_EQ(cached_tokens(rig, branch(generation, 27, 20, 1)), pool.state_pages > 0 ? 0 : 26);
    EXPECT_EQ(cached_tokens(rig, branch(generation, 27, 20, 2)), 26);
  }
}

TEST(PrefixCache, PromptsThatArriveTogetherReadTheirCommonPrefixOnce) {
  for (const Pool& pool : {kHybrid, plain(kHybrid), chunked(kHybrid)}) {
    for (const int steps_between : {0, 1}) {
      Rig rig(pool);
      const Generation generation = make_generation(90, 1);
      for (int seed = 0; seed < 3; ++seed) {
        rig.add(generation);
        rig.add(branch(generation, 70, 10, seed));
        if (steps_between > 0 && seed == 1) rig.step();
      }
      rig.finish();
      EXPECT_LE(rig.backend().tokens_run(), 90 + 2 * (1 + kSpacing) + 3 * (1 + 10));
    }
  }
}

TEST(PrefixCache, AHitGivesPromptLogprobsOnlyFromThoseThatWereKept) {
  for (const Pool& pool : {kHybrid, plain(kHybrid)}) {
    Rig rig(pool);
    Generation generation = make_generation(30, 1);
    for (const auto& [top, hits] :
         {std::pair<std::optional<int>, bool>{{}, false}, {1, false}, {1, true}, {3, false}, {0, true}, {{}, true}}) {
      generation.prompt_logprobs = top;
      EXPECT_EQ(cached_tokens(rig, generation) >= 29 - kSpacing, hits);
    }
  }
}

TEST(PrefixCache, SaltsKeepTenantsApartAndAResetForgetsAll) {
  Rig rig(kHybrid);
  Generation generation = make_generation(30, 1);
  for (const bool hits : {false, true}) {
    for (const char* salt : {"", "a", "ab"}) {
      generation.cache_salt = salt;
      EXPECT_EQ(cached_tokens(rig, generation) > 0, hits);
    }
  }
  rig.clear_cache();
  EXPECT_EQ(rig.stats().cached_pages, 0);
  EXPECT_EQ(cached_tokens(rig, generation), 0);
}

TEST(PrefixCache, NothingIsKeptOfARowThatOverflowed) {
  for (const Pool& pool : {kHybrid, plain(kHybrid)}) {
    for (const int length : {30, 90}) {
      Rig rig(pool);
      Generation generation = make_generation(length, 1);
      generation.boundaries = {10};
      generation.prompt[20] = kOverflowingToken;
      cached_tokens(rig, generation);
      EXPECT_EQ(rig.stats().cached_pages, 0);
    }
  }
}

TEST(PrefixCache, AFullCacheKeepsNoSequenceFromRunningOrFromItsHit) {
  Pool pool = kHybrid;
  pool.pages = 4 * (2 + 4);
  pool.step_tokens = 64;
  Rig rig(pool);
  for (int seed = 0; seed < 8; ++seed) cached_tokens(rig, make_generation(13, 1, seed));
  for (int seed = 8; seed < 12; ++seed) rig.add(make_generation(13, 3, seed));
  rig.step();
  EXPECT_EQ(rig.stats().running, 4);
  rig.finish();
  EXPECT_EQ(rig.stats().preemptions, 0);

  const Generation first = make_generation(70, 16);
  cached_tokens(rig, first);
  Generation whole_arena = branch(with_reply(first), 86, 1, 0);
  whole_arena.max_tokens = 1;
  EXPECT_EQ(cached_tokens(rig, whole_arena), 85);
}

TEST(PrefixCache, ALongPrefixOutlastsShortOnesThatCameLaterButNotForEver) {
  for (const auto& [others, survives] : {std::pair{12, true}, {200, false}}) {
    Pool pool = kHybrid;
    pool.pages = 60;
    pool.state_pages = 4;
    Rig rig(pool);
    cached_tokens(rig, make_generation(100, 1));
    for (int seed = 1; seed <= others; ++seed) cached_tokens(rig, make_generation(7, 1, seed));
    EXPECT_EQ(cached_tokens(rig, make_generation(100, 1)) > 0, survives);
  }
}

TEST(PrefixCache, WhatLeavesTheArenaComesBackFromHostMemoryWhileThatHasRoom) {
  for (Pool pool : {kHybrid, plain(kHybrid), chunked(kHybrid)}) {
    for (const int spill_pages : {0, 8, 100}) {
      pool.pages = 20;
      pool.spill_pages = spill_pages;
      Rig rig(pool);
      for (int seed = 0; seed < 5; ++seed) cached_tokens(rig, make_generation(40, 1, seed));
      EXPECT_EQ(rig.stats().spilled_pages > 0, spill_pages > 0);
      EXPECT_EQ(cached_tokens(rig, make_generation(40, 1)) >= 39 - kSpacing, spill_pages == 100);
    }
  }
}

TEST(PrefixCache, APreemptedSequenceResumesWhereItWas) {
  Pool pool = kHybrid;
  pool.lanes = 1;
  Rig rig(pool);
  rig.add(make_generation(20, 30));
  for (int steps = 0; steps < 10; ++steps) rig.step();
  Generation urgent = make_generation(5, 1, 1);
  urgent.priority = -1;
  rig.add(urgent);
  rig.finish();
  EXPECT_EQ(rig.stats().preemptions, 1);
  EXPECT_EQ(rig.backend().tokens_run(), 20 + 29 + 5);
}

TEST(PrefixCache, ACancelledLongPromptGoesOnFromItsLastInterval) {
  Pool pool = kHybrid;
  pool.caching->interval = 50;
  Rig rig(pool);
  const SequenceId id = rig.add(make_generation(300, 1));
  for (int steps = 0; steps < 5; ++steps) rig.step();
  rig.cancel(id);
  EXPECT_EQ(cached_tokens(rig, make_generation(300, 1)), 150);
}

TEST(PrefixCache, RandomConversationsOnTinyPoolsEqualTheirBaselines) {
  EngineStats totals;
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomWorkload random(seed);
    Rig rig(random.pool(), seed % 3 == 0 ? std::nullopt : std::optional(Script{.seed = seed}));
    const int longest = std::min(rig.backend().capacity().max_model_len, 60);
    if (longest < 2) continue;
    for (int count = 0; count < 24; ++count) {
      const SequenceId id = rig.add(random.generation(longest));
      for (int steps = random.one_in(2) ? 0 : random.between(1, 25); steps > 0; --steps) rig.step();
      if (random.one_in(8)) rig.cancel(id);
      if (random.one_in(50)) rig.clear_cache();
    }
    rig.finish();
    totals.cache_hits += rig.stats().cache_hits;
    totals.preemptions += rig.stats().preemptions;
    totals.spilled_pages += rig.stats().spilled_pages;
    rig.clear_cache();
    EXPECT_EQ(rig.stats().cached_pages + rig.stats().spilled_pages, 0);
  }
  EXPECT_GT(totals.cache_hits, 100'000) << "the workloads are too gentle";
  EXPECT_GT(totals.preemptions, 1000);
  EXPECT_GT(totals.spilled_pages, 3000);
}

}  // namespace
}  // namespace headrace
