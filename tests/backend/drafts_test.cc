// Guessed drafts change neither the text, nor logprobs, nor state.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "backend/script.h"
#include "backend/subject.h"

namespace headrace::testing {
namespace {

constexpr int kLanes = 10;  // With drafts, two of them already pass the 8 tokens at which the GPU changes kernels.
constexpr int kPromptLane = kLanes;

class GuessedDrafts : public Subject {
 protected:
  Rig make_rig(std::optional<Poison> poison, bool enforce_eager = false) const {
    return {device,
            model,
            {.max_num_seqs = kLanes + 1,
             .max_num_batched_tokens = 384,
             .max_drafts = kMaxDrafts,
             .enforce_eager = enforce_eager,
             .poison = poison}};
  }

  States states_of(Rig& rig, int lane) const {
    return read_states(rig.backend(), model, rig[lane].state, rig[lane].position);
  }

  static void start(Rig& rig, Script& script, int lanes) {
    std::vector<Row> rows;
    for (int lane = 0; lane < lanes; ++lane) {
      script.seat(lane, 1 + 7 * lane);
      rows.push_back(script.prefill(lane, kTinyPositions));
    }
    rig.submit(rows);
  }

  // The rows of the lanes that may have room. In a batch, every third step also runs a piece of a prompt.
  static std::vector<Row> drafted_step(Rig& rig, Script& script, int lanes, int step) {
    std::vector<Row> rows;
    for (int lane = 0; lane < lanes; ++lane) {
      if (rig[lane].position < kTinyPositions) rows.push_back(script.decode(lane, nth_attempt(step + 5 * lane)));
    }
    if (lanes == 1 || step % 3 != 0 || rows.empty()) return rows;
    if (step == 0) script.seat(kPromptLane, kTinyPositions);
    rows.push_back(script.prefill(kPromptLane, 1 + step % 7));
    return rows;
  }

  Scores run_briefly(Poison poison, bool enforce_eager = false) const {
    Rig rig = make_rig(poison, enforce_eager);
    Script script(rig, model);
    start(rig, script, kLanes);
    for (int step = 0; step < 3 * kLanes; ++step) rig.submit(drafted_step(rig, script, kLanes - step % kLanes, step));
    rig.drain();
    EXPECT_TRUE(script.was_followed());
    return rig.all_scores();
  }
};

// Two steps are in flight, and each lane runs until the context is full.
TEST_P(GuessedDrafts, EveryAcceptanceCountAgreesWithPlainDecoding) {
  struct Outcome {
    Scores scores;
    std::map<int, States> states;  // By position.
  };
  Rig rig = make_rig(Poison::kNan);
  std::map<std::pair<int, int>, Outcome> outcomes;  // By the batch's size and the lane.
  for (const int lanes : {1, 2, kLanes}) {
    Script script(rig, model);
    start(rig, script, lanes);
    for (int step = 0;; ++step) {
      const std::vector<Row> rows = drafted_step(rig, script, lanes, step);
      if (rows.empty() && rig.is_idle()) break;
      rig.submit(rows);
      if (!rows.empty() && step % 11 != 10) continue;
      rig.drain();
      const int lane = step % lanes;
      outcomes[{lanes, lane}].states[rig[lane].position] = states_of(rig, lane);
    }
    ASSERT_TRUE(script.was_followed()) << "in a batch of " << lanes;
    for (int lane = 0; lane < lanes; ++lane) outcomes[{lanes, lane}].scores = rig[lane].scores;
  }

  const auto name = [](std::pair<int, int> key) { return fmt::format("lane {} of {}", key.second, key.first); };
  Script script(rig, model);
  start(rig, script, kLanes);
  for (rig.drain();;) {
    for (const auto& [key, outcome] : outcomes) {
      const auto states = outcome.states.find(rig[key.second].position);
      if (states == outcome.states.end()) continue;
      expect_agreement(fmt::format("{} at {}", name(key), states->first), states->second, states_of(rig, key.second));
    }
    std::vector<Row> rows;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (rig[lane].position < kTinyPositions) rows.push_back(script.decode(lane, {}));
    }
    if (rows.empty()) break;
    rig.run(rows);
  }
  for (const auto& [key, outcome] : outcomes) {
    EXPECT_EQ(std::ssize(outcome.scores), kTinyPositions);
    expect_agreement(name(key), outcome.scores, rig[key.second].scores);
  }
}

TEST_P(GuessedDrafts, PoisonChangesNoBitAndGraphsAgreeWithEagerSteps) {
  const Scores clean = run_briefly(Poison::kZero);
  EXPECT_TRUE(identical(run_briefly(Poison::kHuge), clean));
  expect_agreement("eager steps", run_briefly(Poison::kNan, /*enforce_eager=*/true), clean);
}

// Lane 0 stops at the draw of its prefill, and lane i at the i-th token of a run of accepted drafts. Each then goes on
// with more of a prompt, as the next turn of a conversation does.
TEST_P(GuessedDrafts, AStopCutsTheRunAndTheStoppedLaneChangesNothing) {
  constexpr int kStops = kMaxDrafts + 2;
  constexpr int kPromptLength = 59;  // The runs cross the edge of a tile, and in some models of a page.
  constexpr Attempt kAllRight{.kind = Attempt::Kind::kLong, .drafts = kMaxDrafts};
  Rig rig = make_rig(std::nullopt);
  for (const int batch : {1, kStops}) {
    Script script(rig, model);
    const auto decode_all = [&](Attempt attempt) {
      for (int first = 0; first < kStops; first += batch) {
        std::vector<Row> rows(batch);
        for (int i = 0; i < batch; ++i) rows[i] = script.decode(first + i, attempt);
        rig.submit(rows);
      }
    };
    const auto pages_of = [&](int lane) {
      return std::vector{read_pages(rig.backend(), rig[lane].state), read_pages(rig.backend(), rig[lane].kv_pages),
                         read_pages(rig.backend(), rig[lane].chunk_pages)};
    };
    for (int lane = 0; lane < kStops; ++lane) {
      script.seat(lane, kPromptLength, lane);
      rig.submit({script.prefill(lane, kPromptLength)});
    }
    decode_all(kAllRight);
    std::vector<std::vector<std::vector<std::byte>>> before(kStops);
    for (int lane = 0; lane < kStops; ++lane) before[lane] = pages_of(lane);
    decode_all(kAllRight);
    decode_all({});
    rig.drain();
    ASSERT_TRUE(script.was_followed()) << "in a batch of " << batch;

    Scores continued;
    Scores cold;
    for (int lane = 0; lane < kStops; ++lane) {
      const std::string what = fmt::format("lane {} in a batch of {}", lane, batch);
      EXPECT_TRUE(pages_of(lane) == before[lane]) << what << " has changed its pages after it stopped";
      rig[lane].extend(random_tokens(12, lane));
      Sequence& twin = rig.seat(kPromptLane, rig[lane].prompt);
      rig.run({twin.prefill(rig[lane].position)});
      expect_agreement(what, states_of(rig, lane), states_of(rig, kPromptLane));
      append(continued, rig.score_rest(rig[lane]));
      append(cold, rig.score_rest(twin));
    }
    expect_agreement(fmt::format("after stops in a batch of {}", batch), continued, cold);
  }
}

TEST_P(GuessedDrafts, ADrawThatIsNotFiniteStopsOnlyItsLane) {
  Rig healthy = make_rig(Poison::kNan);
  const auto run = [&](Rig& rig) {
    Script script(rig, model);
    start(rig, script, 2);
    for (int step = 0; step < 3; ++step) {
      const Attempt attempt{.kind = Attempt::Kind::kLong, .drafts = 2};
      rig.submit({script.decode(0, attempt), script.decode(1, attempt)});
    }
    rig.drain();
  };
  run(healthy);

  const Token spoiled = healthy[0].text().at(4);  // The anchor of the second decoding row.
  ASSERT_EQ(std::ranges::count(healthy[1].text(), spoiled), 0);
  const std::vector<float> table = spoil_embedding(model, spoiled);
  Rig rig = make_rig(Poison::kNan);
  run(rig);
  ASSERT_EQ(rig[0].runs.size(), 4);
  EXPECT_EQ(rig[0].runs[2].count, 1);
  EXPECT_EQ(rig[0].runs[3].count, 0);
  EXPECT_FALSE(rig[0].scores.back().finite);
  EXPECT_TRUE(identical(rig[1].scores, healthy[1].scores));
}

// The tokens before it give it the weight zero in attention, but zero times NaN is NaN.
TEST_P(GuessedDrafts, ARejectedDraftThatIsNotFiniteChangesNothing) {
  const auto run = [&](int lanes, std::optional<Token> wrong_draft) {
    Rig rig = make_rig(Poison::kNan);
    Script script(rig, model);
    start(rig, script, lanes);
    for (int step = 0; step < 8; ++step) {
      std::vector<Row> rows(lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        const int right = (step + lane) % 4;
        const int wrong = script.position(lane) + 1 + right;
        rows[lane] = script.decode(lane, {.kind = Attempt::Kind::kLong, .drafts = 4, .right = right});
        Guess& guess = rows[lane].guess;
        if (wrong_draft) guess.tokens[wrong - guess.position] = *wrong_draft;
      }
      rig.submit(rows);
    }
    rig.drain();
    EXPECT_TRUE(script.was_followed()) << "in a batch of " << lanes;
    return rig.all_scores();
  };
  const Scores alone = run(1, std::nullopt);
  const Scores together = run(kLanes, std::nullopt);

  const auto is_unused = [&](Token token) { return !std::ranges::contains(together, token, &ScoredToken::token); };
  const Token spoiled = *std::ranges::find_if(std::views::iota(Token{0}), is_unused);
  const std::vector<float> table = spoil_embedding(model, spoiled);
  expect_agreement("alone", run(1, spoiled), alone);
  expect_agreement("together", run(kLanes, spoiled), together);
}

// The GPU's bounds leave room for rounding, and must still catch a rollback to the wrong token: by the window of every
// block, and by the matrices of the first. FP8's rounding can hide the latter, but every format runs the same kernel.
TEST_P(GuessedDrafts, AStateThatIsOneTokenOffIsOutOfTheGpusBounds) {
  const std::vector<double> bounds = state_bounds(Device::kCuda);
  if (bounds.empty()) GTEST_SKIP() << "no state";
  Rig rig = make_rig(std::nullopt);
  Script script(rig, model);
  start(rig, script, 1);
  rig.drain();
  for (States before = states_of(rig, 0); rig[0].position < kTinyPositions;) {
    rig.run({script.decode(0, {})});
    States after = states_of(rig, 0);
    for (size_t i = 0; i < bounds.size(); ++i)
      ASSERT_GT(relative_error(before[i].window, after[i].window), 2 * bounds[i]);
    if (format != WeightFormat::kFp8Block) {
      ASSERT_GT(relative_error(before[0].matrices, after[0].matrices), 2 * bounds[0]);
    }
    before = std::move(after);
  }
}

using ::testing::ValuesIn;
INSTANTIATE_TEST_SUITE_P(Cpu, GuessedDrafts, ValuesIn(published_cases(Device::kCpu)), name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, GuessedDrafts, ValuesIn(published_cases(Device::kCuda)), name_of_case);

}  // namespace
}  // namespace headrace::testing
