#include "engine/pipeline.h"

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "engine/fake_backend.h"
#include "engine/pipeline_rig.h"
#include "engine/transcripts.h"

namespace headrace {
namespace {

TEST(Pipeline, WorksOneStepAheadAndWastesNoStepAtTheLengthLimit) {
  Rig rig({});
  rig.add(make_generation(5, 7));
  rig.step();
  EXPECT_EQ(rig.backend().steps_in_flight(), 1);
  rig.finish();
  EXPECT_EQ(rig.backend().tokens_run(), 5 + 6);
  EXPECT_EQ(rig.stats().steps, 7);
  EXPECT_EQ(rig.stats().decode_steps, 6);
  EXPECT_EQ(rig.stats().decode_distinct_experts, 6);
}

TEST(Pipeline, ASlotsNextOwnerInheritsNothing) {
  Rig rig({.lanes = 1, .pages = 5});
  for (int seed = 0; seed < 3; ++seed) rig.add(make_generation(7 - 3 * seed, 5, seed));
  rig.finish();
}

TEST(Pipeline, ChunksOfEveryLengthGiveTheSameReplyBesideADecodingRow) {
  for (int step_tokens = 1; step_tokens <= 6; ++step_tokens) {
    for (int length = 1; length <= 9; ++length) {
      Rig rig({.step_tokens = step_tokens});
      rig.add(make_generation(1, 12));
      Generation generation = make_generation(length, 3, length);
      generation.prompt_logprobs = 2;
      generation.logprobs = 1;
      rig.add(generation);
      rig.finish();
    }
  }
}

TEST(Pipeline, ASequenceOfManyAttentionChunksNeedsThePagesOfOne) {
  for (int length = 1; length < 40; ++length) {
    Rig rig({.pages = 10 + 3, .state_pages = 0, .chunks = ChunkLayout{.tokens = 7, .page_tokens = 3}});
    ASSERT_EQ(rig.backend().capacity().max_model_len, 40);
    rig.add(make_generation(length, 40 - length));
    rig.finish();
    EXPECT_EQ(rig.backend().tokens_run(), 39);
  }
}

TEST(Pipeline, AStopTokenEndsTheReplyAtEveryPositionAndWinsOverTheLength) {
  Generation generation = make_generation(3, 6);
  const std::vector<ScoredToken> tokens = baseline(generation).tokens;
  for (const ScoredToken& token : tokens) {
    generation.stop_tokens = {kFakeVocabulary + 7, token.token};
    Rig rig({});
    const SequenceId id = rig.add(generation);
    rig.finish();
    EXPECT_EQ(rig.reply(id).finish, FinishReason::kStop);
    EXPECT_EQ(rig.reply(id).tokens.back().token, token.token);
    EXPECT_EQ(rig.stats().generated_tokens, std::ssize(rig.reply(id).tokens));
  }
}

TEST(Pipeline, ScoresAPromptWithoutDrawing) {
  for (const int length : {1, 2, 40}) {
    Generation generation = make_generation(length, 0);
    generation.prompt_logprobs = 0;
    Rig rig({});
    const SequenceId id = rig.add(generation);
    rig.finish();
    EXPECT_EQ(std::ssize(rig.reply(id).prompt), length - 1);
  }
}

TEST(Pipeline, PromptLogprobsSurviveAPreemptionInTheMiddleOfThePrompt) {
  Rig rig({.step_tokens = 2, .pages = 9});
  rig.add(make_generation(2, 12));
  Generation generation = make_generation(16, 2, 1);
  generation.prompt_logprobs = 1;
  const SequenceId id = rig.add(generation);
  for (int steps = 0; steps < 5; ++steps) rig.step();
  ASSERT_EQ(rig.stats().preemptions, 1);
  ASSERT_TRUE(rig.reply(id).prompt.empty());
  rig.finish();
  EXPECT_EQ(rig.stats().prompt_tokens, 2 + 16);
}

TEST(Pipeline, ANonFiniteRowFailsAlone) {
  for (const bool scored : {false, true}) {
    Rig rig({.lanes = 2, .step_tokens = 4});
    rig.add(make_generation(3, 20));
    Generation overflowing = make_generation(9, 5, 1);
    overflowing.prompt[2] = kOverflowingToken;
    if (scored) overflowing.prompt_logprobs = 0;
    const SequenceId id = rig.add(overflowing);
    rig.add(make_generation(2, 5, 2));
    rig.finish();
    EXPECT_EQ(rig.reply(id).finish, FinishReason::kNonFinite);
    EXPECT_TRUE(rig.reply(id).tokens.empty());
  }
}

TEST(Pipeline, EveryAcceptanceCountGivesTheSameReplyInFewerSteps) {
  for (int right = 0; right <= kMaxDrafts; ++right) {
    Rig rig({.pages = 100}, Script{.right = right});
    rig.add(make_generation(3, 200));
    rig.finish();
    const DraftStats drafts = rig.stats().drafts;
    EXPECT_GT(drafts.rounds, 0);
    EXPECT_GE(rig.stats().steps + drafts.accepted, 200);
    EXPECT_LE(rig.stats().steps, 200 / (1 + right) + 4);
    for (int place = 0; place < kMaxDrafts; ++place) EXPECT_EQ(drafts.accepted_at[place] > 0, place < right);
  }
}

TEST(Pipeline, AcceptedDraftsEndAtTheLengthLimitAndAtTheContextLimit) {
  for (int length = 1; length < 24; ++length) {
    for (const Script& script : {Script{.right = kMaxDrafts}, Script{.seed = length}}) {
      Rig rig({.pages = 2 + 6}, script);
      rig.add(make_generation(length, 24 - length));
      rig.finish();
      EXPECT_EQ(rig.stats().preemptions, 0);
    }
  }
}

TEST(Pipeline, AStopInsideAnAcceptedRunEndsTheReplyAndTheLane) {
  Generation generation = make_generation(3, 30);
  const std::vector<ScoredToken> tokens = baseline(generation).tokens;
  for (const ScoredToken& token : tokens) {
    Rig rig({}, Script{.right = kMaxDrafts});
    generation.stop_tokens = {token.token};
    const SequenceId id = rig.add(generation);
    rig.finish();
    EXPECT_EQ(rig.reply(id).finish, FinishReason::kStop);
    EXPECT_EQ(rig.backend().tokens_run(), 3 + std::ssize(rig.reply(id).tokens) - 1);
  }
}

Generation constrained(const FakeConstraint::Rule& rule, int seed) {
  Generation generation = make_generation(3, 40, seed);
  generation.constraint = std::make_shared<FakeConstraint>(rule);
  return generation;
}

TEST(Pipeline, AConstraintKeepsTwoStepsInFlightAndCostsNothingOnceItIsOver) {
  Rig rig({});
  rig.add(constrained({.restricted = 5}, 0));
  rig.step();
  EXPECT_EQ(rig.backend().steps_in_flight(), 1);
  rig.finish();
  EXPECT_EQ(rig.backend().constrained_steps(), 5 + 1);
}

TEST(Pipeline, AConstraintThatThrowsFailsAlone) {
  Rig rig({.lanes = 16, .step_tokens = 128, .pages = 256}, Script{});
  for (int seed = 0; seed < 15; ++seed) rig.add(constrained({.restricted = 40}, seed));
  const SequenceId id = rig.add(constrained({.restricted = 40, .throws_at = 9}, 0));
  rig.finish();
  EXPECT_EQ(rig.reply(id).finish, FinishReason::kConstraintFailed);
  EXPECT_GT(rig.stats().drafts.accepted, 0);
}

// The first mask leaves its sequence in debt for some 25 tokens. The fifth waits for `released`, if there is one.
std::function<void()> slow_at_first(const std::shared_future<void>& released = {}) {
  return [released, calls = std::make_shared<int>(0)] {
    if (++*calls == 1) std::this_thread::sleep_for(std::chrono::milliseconds(75));
    if (*calls == 5 && released.valid()) released.wait();
  };
}

TEST(Pipeline, NoOneWaitsForTheMasksOfASequenceThatHasBeenSlow) {
  Rig rig({.pages = 512});
  std::promise<void> release;
  const SequenceId slow =
      rig.add(constrained({.restricted = 40, .before_masks = slow_at_first(release.get_future())}, 0));
  while (rig.reply(slow).tokens.size() < 4) rig.step();
  const SequenceId other = rig.add(constrained({.restricted = 40}, 1));
  while (!rig.reply(other).finish) rig.step();
  EXPECT_EQ(rig.reply(slow).tokens.size(), 4);
  release.set_value();
  rig.finish();
}

TEST(Pipeline, SlowMasksChangeNoReplyUnderDraftsPreemptionAndFailure) {
  Rig rig({.lanes = 4, .step_tokens = 9, .pages = 26}, Script{});
  for (int seed = 0; seed < 8; ++seed) {
    FakeConstraint::Rule rule{.restricted = 5 * (seed + 1), .before_masks = seed % 4 > 0 ? slow_at_first() : nullptr};
    if (seed == 5) rule.throws_at = 9;
    rig.add(constrained(rule, seed));
  }
  while (rig.reply(SequenceId{2}).tokens.size() < 5) rig.step();
  rig.cancel(SequenceId{2});
  rig.finish();
  EXPECT_EQ(rig.reply(SequenceId{5}).finish, FinishReason::kConstraintFailed);
  EXPECT_GT(rig.stats().preemptions, 0);
}

// Over the steps, the target is waiting, prefilling, decoding, preempted, recomputing and finished.
TEST(Pipeline, CancellingAtAnyStepDisturbsNoOtherSequence) {
  for (uint64_t target = 0; target < 4; ++target) {
    for (int moment = 0; moment < 70; ++moment) {
      Rig rig({.lanes = 3, .step_tokens = 5, .pages = 12}, moment % 2 == 0 ? std::nullopt : std::optional(Script{}));
      for (int seed = 0; seed < 4; ++seed) rig.add(make_generation(6, 14, seed));
      for (int steps = 0; steps < moment; ++steps) rig.step();
      rig.cancel(SequenceId{target});
      rig.cancel(SequenceId{target});
      rig.finish();
    }
  }
}

TEST(Pipeline, RandomWorkloadsOnTinyPoolsEqualTheirBaselines) {
  int64_t preemptions = 0;
  int64_t accepted = 0;
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
    Pool pool{.lanes = between(1, 8), .step_tokens = between(1, 20)};
    pool.page_tokens = between(2, 5);
    pool.state_pages = between(0, 3);
    pool.pages = pool.state_pages + between(1, 24);
    if (seed % 3 == 0) {
      pool.chunks = {.tokens = between(1, 14), .page_tokens = between(2, 4)};
      ++pool.pages;
    }
    Rig rig(pool, seed % 4 == 0 ? std::nullopt : std::optional(Script{.seed = seed}));
    const int longest = rig.backend().capacity().max_model_len;
    if (longest < 2) continue;
    for (int count = 1; count <= 16; ++count) {
      const int length = between(1, between(1, longest - 1));
      Generation generation = make_generation(length, between(0, longest - length), between(0, 1000));
      if (between(0, 2) == 0) generation.stop_tokens = {between(0, kFakeVocabulary), between(0, kFakeVocabulary)};
      if (between(0, 1) == 0) generation.logprobs = between(0, 3);
      if (between(0, 1) == 0) generation.prompt_logprobs = between(0, 3);
      if (between(0, 15) == 0) generation.prompt[between(0, length - 1)] = kOverflowingToken;
      if (between(0, 3) == 0) {
        FakeConstraint::Rule rule{.restricted = between(0, 30)};
        if (between(0, 200) == 0) rule.throws_at = between(1, 9);
        generation.constraint = std::make_shared<FakeConstraint>(rule);
      }
      rig.add(generation);
      for (int steps = between(0, 6); steps > 0; --steps) rig.step();
      if (between(0, 4) == 0) rig.cancel(SequenceId(between(0, count - 1)));
    }
    rig.finish();
    preemptions += rig.stats().preemptions;
    accepted += rig.stats().drafts.accepted;
  }
  EXPECT_GT(preemptions, 1000) << "the workloads are too gentle";
  EXPECT_GT(accepted, 10'000);
}

}  // namespace
}  // namespace headrace
