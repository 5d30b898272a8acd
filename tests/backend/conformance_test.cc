// What every back end must do, whatever the batch, the chunks, the pages and the leftovers in memory.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "backend/subject.h"
#include "blocks/cost.h"
#include "delta_rule/pool.h"

namespace headrace::testing {
namespace {

using delta_rule::kRingTokens;

constexpr int kLanes = 20;  // Well beyond the 8 tokens at which the GPU changes kernels.
constexpr int kLastLane = kLanes - 1;
constexpr int kTwoRings = 2 * kRingTokens + 1;  // Decoding steps that take a ring through two flushes.

class Conformance : public Subject {
 protected:
  static BackendOptions options(std::optional<Poison> poison = Poison::kNan) {
    return {.max_num_seqs = kLanes, .max_num_batched_tokens = 384, .poison = poison};
  }

  // Prefills and decodes batches of every size. Each decoding step starts at another lane.
  Scores run_every_batch_size(std::optional<Poison> poison, bool enforce_eager = false) const {
    const int lanes = device == Device::kCuda ? 258 : kLanes;
    Rig rig(device, model,
            {.max_num_seqs = lanes, .max_num_batched_tokens = 384, .enforce_eager = enforce_eager, .poison = poison});
    for (int lane = 0, size = 0; lane < lanes; ++size) {
      std::vector<Row> rows;
      for (; lane < lanes && std::ssize(rows) < size; ++lane) {
        rows.push_back(rig.seat(lane, random_tokens(1 + lane % 7, lane), forcing(lane)).prefill());
      }
      rig.run(rows);
    }
    for (int size = 0; size <= lanes; ++size) {
      std::vector<Row> rows(size);
      for (int i = 0; i < size; ++i) rows[i] = rig[(7 * size + i) % lanes].decode();
      rig.run(rows);
    }
    return rig.all_scores();
  }
};

// Draws a varied text, and the same one from the same logits.
Sampling wandering() { return {.distribution = {.temperature = 2, .seed = 7}}; }

std::vector<Row> decode_lanes(Rig& rig, int first, int count) {
  std::vector<Row> rows(count);
  for (int i = 0; i < count; ++i) rows[i] = rig[first + i].decode();
  return rows;
}

void start_lanes(Rig& rig, int first, int count) {
  std::vector<Row> rows;
  for (int lane = first; lane < first + count; ++lane) {
    rows.push_back(rig.seat(lane, random_tokens(1 + lane % 9, 100 + lane), forcing(lane)).prefill());
  }
  rig.run(rows);
}

TEST_P(Conformance, PoisonChangesNoBitAtAnyBatchSize) {
  const Scores clean = run_every_batch_size(Poison::kZero);
  EXPECT_TRUE(identical(run_every_batch_size(Poison::kNan), clean));
  EXPECT_TRUE(identical(run_every_batch_size(Poison::kHuge), clean));
}

TEST_P(Conformance, GraphsAgreeWithEagerSteps) {
  expect_agreement("graphs", run_every_batch_size(std::nullopt), run_every_batch_size(std::nullopt, true));
}

TEST_P(Conformance, SequencesThatSitOutInTheFirstAndLastPagesAreUnharmed) {
  Rig rig(device, model, options());
  const auto run = [&](bool with_others) {
    for (const int lane : {0, kLastLane}) rig.finish_alone(rig.seat(lane, random_tokens(70, lane), {}));
    if (with_others) {
      start_lanes(rig, 1, kLanes - 2);
      for (int size = 0; size <= kLanes - 2; ++size) rig.run(decode_lanes(rig, 1, size));
    }
    return std::pair(rig.finish_alone(rig[0], 3), rig.finish_alone(rig[kLastLane], 3));
  };
  const auto alone = run(false);
  const auto among_others = run(true);
  EXPECT_TRUE(identical(among_others.first, alone.first));
  EXPECT_TRUE(identical(among_others.second, alone.second));
}

TEST_P(Conformance, AReusedSlotRemembersNothing) {
  Rig rig(device, model, options(std::nullopt));
  int unused_lane = 1;
  for (const int length : {1, 2, 40}) {
    const std::vector<Token> prompt = random_tokens(length, 1);
    const Scores fresh = rig.finish_alone(rig.seat(unused_lane++, prompt), 4);
    rig.finish_alone(rig.seat(0, random_tokens(150, 2), {.distribution = {.penalties = {2, 2, 2}}}), 4);
    EXPECT_TRUE(identical(rig.finish_alone(rig.seat(0, prompt), 4), fresh)) << length << " tokens";
  }
}

TEST_P(Conformance, RowsCanForkFromOneSlotWithoutChangingIt) {
  Rig rig(device, model, options());
  if (rig.backend().capacity().layout.chunks) GTEST_SKIP() << "a chunk's pages are not shared";
  const int shared = rig.backend().capacity().layout.page_tokens;
  const auto seat = [&](int lane) -> Sequence& {
    std::vector<Token> prompt = random_tokens(shared, 3);
    for (const Token token : random_tokens(1 + 20 * lane, lane)) prompt.push_back(token);
    return rig.seat(lane, prompt);
  };
  const auto finish = [&](const std::vector<Row>& rows) {
    for (int lane = 0; lane < 3; ++lane) rig[lane].scores.clear();
    rig.run(rows);
    return std::vector{rig.finish_alone(rig[0], 3), rig.finish_alone(rig[1], 3), rig.finish_alone(rig[2], 3)};
  };

  for (const int lane : {0, 1, 2}) rig.run({seat(lane).prefill(shared)});
  const std::vector<Scores> in_place = finish({rig[0].prefill(), rig[1].prefill()});

  rig.run({seat(2).prefill(shared)});
  std::vector<Row> forks;
  for (const int lane : {0, 1}) {
    Sequence& fork = seat(lane);
    fork.position = shared;
    fork.kv_pages.front() = rig[2].kv_pages.front();
    forks.push_back(fork.prefill());
    forks.back().read_state = rig[2].state;
  }
  const std::vector<Scores> forked = finish(forks);
  for (const int lane : {0, 1, 2}) EXPECT_TRUE(identical(forked[lane], in_place[lane])) << "lane " << lane;
}

// Three lanes come to the same point. Then one decodes and one prefills, from their own slots or from the third's.
TEST_P(Conformance, RowsCanForkFromASlotWithPendingRecords) {
  Rig rig(device, model, options());
  const auto run = [&](int decoded, bool forks) {
    for (const int lane : {0, 1, 2}) rig.finish_alone(rig.seat(lane, random_tokens(6, 3), wandering()), decoded);
    rig[1].extend(random_tokens(decoded % 2 * 20, 4));
    std::vector<Row> rows = {rig[0].decode(), rig[1].prefill()};
    if (forks) rows[0].read_state = rows[1].read_state = rig[2].state;
    rig.run(rows);
    for (int step = 0; step < kTwoRings; ++step) rig.run(decode_lanes(rig, 0, 3));
    return rig.all_scores();
  };
  for (const int decoded : {1, 2, kRingTokens - 1, kRingTokens, kTwoRings}) {
    EXPECT_TRUE(identical(run(decoded, true), run(decoded, false))) << decoded << " decoded tokens";
  }
}

TEST_P(Conformance, APrefillCanFollowAnyNumberOfDecodingSteps) {
  Rig rig(device, model, options());
  Sequence& sequence = rig.seat(0, random_tokens(2, 5), wandering());
  for (int steps = 1; steps <= kTwoRings; ++steps) {
    rig.finish_alone(sequence, steps);
    sequence.extend(random_tokens(steps % 5 == 0 ? 30 : steps % 4, steps));
  }
  Scores whole = rig.finish_alone(rig.seat(1, sequence.prompt));
  Scores alternating = rig.finish_alone(sequence);
  whole.pop_back();
  alternating.pop_back();
  expect_agreement("alternating phases", alternating, whole);
}

TEST_P(Conformance, ChunkingsAgreeAloneAndBesideDecodingRows) {
  Rig rig(device, model, options());
  const std::vector<Token> prompt = random_tokens(200, 4);
  const Scores whole = rig.finish_alone(rig.seat(0, prompt, forcing(5)), 2);
  // Each list of sizes repeats until the prompt ends.
  for (const std::vector<int>& sizes : {std::vector{1}, {1, 198}, {2, 3, 5}, {16, 17}, {63, 1, 64, 65}}) {
    for (const int neighbours : {0, 3, kLanes - 1}) {
      if (sizes.size() == 1 && neighbours > 3) continue;
      start_lanes(rig, 1, neighbours);
      Sequence& sequence = rig.seat(0, prompt, forcing(5));
      for (size_t i = 0; sequence.position < std::ssize(prompt); ++i) {
        std::vector<Row> rows = decode_lanes(rig, 1, neighbours);
        rows.push_back(
            sequence.prefill(std::min<int>(sizes[i % sizes.size()], std::ssize(prompt) - sequence.position)));
        rig.run(rows);
      }
      const std::string what = fmt::format("chunks of {}... beside {} rows", sizes.front(), neighbours);
      expect_agreement(what, rig.finish_alone(sequence, 2), whole);
    }
  }
}

TEST_P(Conformance, DecodingAgreesWithPrefillAndWithTheCpu) {
  Rig rig(device, model, options());
  for (const int batch : {1, kLanes}) {
    start_lanes(rig, 1, batch - 1);
    const Sequence& sequence = rig.seat(0, random_tokens(5, 6), wandering());
    rig.finish_alone(rig[0]);
    for (int step = 0; step < 140; ++step) {
      std::vector<Row> rows = decode_lanes(rig, 0, batch);
      // Every other step, the rows share their step with a prompt.
      if (batch > 1 && step % 2 == 1) rows.back() = rig.seat(kLastLane, random_tokens(3, step)).prefill();
      rig.run(rows);
    }
    const Scores decoded = sequence.scores;
    const std::vector<Token> text = sequence.text();

    Scores prefilled = rig.finish_alone(rig.seat(0, text));
    Scores on_cpu = score_on_cpu(model, text);
    prefilled.pop_back();
    on_cpu.pop_back();
    SCOPED_TRACE(batch);
    expect_agreement("decoding against prefill", decoded, prefilled);
    expect_agreement("decoding against the CPU", decoded, on_cpu);
    expect_agreement("prefill against the CPU", prefilled, on_cpu);
  }
}

TEST_P(Conformance, TwoStepsInFlightEqualOneAtATime) {
  constexpr int kSequences = 8;
  Rig rig(device, model, options());
  const auto run = [&](bool overlaps) {
    for (int step = 0; step < kSequences + 4; ++step) {
      std::vector<Row> rows = decode_lanes(rig, 0, std::min(step, kSequences));
      if (step < kSequences) {
        const Sampling sampling{.distribution = {.penalties = {.frequency = 1}, .seed = static_cast<uint64_t>(step)}};
        rows.push_back(rig.seat(step, random_tokens(1 + 9 * step, step), sampling).prefill());
      }
      rig.submit(rows);
      if (!overlaps) rig.drain();
    }
    rig.drain();
    return rig.all_scores();
  };
  const Scores one_at_a_time = run(false);
  EXPECT_TRUE(identical(run(true), one_at_a_time));
}

TEST_P(Conformance, ARowsSpansNeedNotOutliveItsLaunch) {
  Rig rig(device, model, options());
  const Scores expected = rig.finish_alone(rig.seat(1, random_tokens(70, 1)));
  Sequence& sequence = rig.seat(1, random_tokens(70, 1));
  rig.backend().launch(std::vector{sequence.prefill()});
  std::ranges::fill(sequence.prompt, 0);
  std::ranges::fill(sequence.kv_pages, Page{0});
  StepResult result = rig.backend().collect();
  result.scored.push_back(result.drawn.at(0));
  EXPECT_TRUE(identical(result.scored, expected));
}

TEST_P(Conformance, ANonFiniteSequenceIsFlaggedAndLeavesItsNeighboursUnchanged) {
  constexpr Token kSpoiled = kTinyVocabulary - 1;
  const std::vector<float> table = spoil_embedding(model, kSpoiled);
  Rig rig(device, model, options());
  for (const int batch : {3, kLanes}) {
    const auto run = [&](Token first_of_lane_one) {
      std::vector<Row> rows;
      for (int lane = 0; lane < batch; ++lane) {
        std::vector<Token> prompt = random_tokens(5, lane, kSpoiled);
        if (lane == 1) prompt.front() = first_of_lane_one;
        rows.push_back(
            rig.seat(lane, prompt, {.suppressed = {kSpoiled}, .suppressed_until = kTinyPositions}).prefill());
      }
      rig.run(rows);
      for (int step = 0; step < 3; ++step) rig.run(decode_lanes(rig, 0, batch));
      return std::vector{rig[0].scores, rig[1].scores, rig[2].scores};
    };
    const std::vector<Scores> spoiled = run(kSpoiled);
    const std::vector<Scores> healthy = run(0);
    EXPECT_TRUE(identical(spoiled[0], healthy[0]));
    EXPECT_TRUE(identical(spoiled[2], healthy[2]));
    EXPECT_TRUE(std::ranges::all_of(healthy[1], &ScoredToken::finite));
    for (const ScoredToken& score : spoiled[1]) {
      EXPECT_FALSE(score.finite);
      EXPECT_TRUE(score.token >= 0 && score.token < kTinyVocabulary) << score.token;
    }
  }
}

TEST_P(Conformance, ScoresOnlyTheTokensAskedFor) {
  Rig rig(device, model, options());
  const std::vector<Token> prompt = random_tokens(300, 8);
  const Scores all = rig.finish_alone(rig.seat(0, prompt));
  Row row = rig.seat(0, prompt).prefill();
  row.draws = false;
  row.first_scored = 130;
  row.scored = row.scored.subspan(130, 150);
  expect_agreement("a range", rig.run({row}).scored, Scores(all.begin() + 130, all.begin() + 280));
}

TEST_P(Conformance, CountsTheExpertsThatRealTokensReach) {
  const int blocks = count_expert_blocks(model);  // Each has 8.
  int active = 0;
  for (const Experts* block : expert_blocks(model)) active += block->active;
  Rig rig(device, model, options());
  EXPECT_EQ(rig.run({rig.seat(0, random_tokens(200, 9)).prefill()}).distinct_experts, 8 * blocks);
  EXPECT_EQ(rig.run({rig[0].decode()}).distinct_experts, active);
  EXPECT_EQ(rig.run({}).distinct_experts, 0);

  // Equal sequences reach the same experts, so any more come from padding.
  for (int lane = 0; lane < kLastLane; ++lane) rig.finish_alone(rig.seat(lane, random_tokens(2, 9)));
  for (const int batch : {kLastLane, 3}) EXPECT_EQ(rig.run(decode_lanes(rig, 0, batch)).distinct_experts, active);
}

// The rank holds five experts of eight, of which one has scales of 0 and one of 1e-30. Small batches leave some empty.
TEST_P(Conformance, SomeOfTheExpertsIgnorePoisonAndEarlierBatches) {
  StoredScales scales;
  if (expert_blocks(model).empty()) GTEST_SKIP() << "no experts";
  for (Experts* block : expert_blocks(model)) {
    scales.degenerate(*block);
    *block = holding(*block, {7, 4, 0, 1, 5});
  }
  const std::vector<Token> text = random_tokens(300, 10);
  const auto run = [&](std::optional<Poison> poison) {
    Rig rig(device, model, options(poison));
    rig.finish_alone(rig.seat(0, text, forcing(0)));
    start_lanes(rig, 1, kLastLane);
    for (const int batch : {1, 2, kLastLane, 3, 9, 1}) rig.run(decode_lanes(rig, 1, batch));
    return rig.all_scores();
  };
  const Scores clean = run(Poison::kZero);
  for (const auto poison : {std::optional<Poison>(), {Poison::kNan}, {Poison::kHuge}}) {
    EXPECT_TRUE(identical(run(poison), clean));
  }

  Rig rig(device, model, options());
  const Scores on_cpu = score_on_cpu(model, text);
  expect_agreement("prefill against the CPU", Scores(clean.begin(), clean.begin() + std::ssize(text)), on_cpu);
  Sequence& sequence = rig.seat(0, text, forcing(0));
  while (sequence.position < std::ssize(text)) rig.run({sequence.prefill(3)});
  expect_agreement("small steps against the CPU", sequence.scores, on_cpu);
}

// The large families come only in their published formats.
std::vector<Case> cases(Device device, std::initializer_list<WeightFormat> formats) {
  std::vector<Case> all = {{device, Family::kKimiK3, WeightFormat::kMxfp4},
                           {device, Family::kKimiK2, WeightFormat::kInt4},
                           {device, Family::kKimiK2, WeightFormat::kFp8Block},
                           {device, Family::kLlama4, WeightFormat::kFp8Channel},
                           {device, Family::kMixed, WeightFormat::kFp8Block}};
  for (const Family family : {Family::kDense, Family::kHybrid, Family::kGated}) {
    for (const WeightFormat format : formats) all.push_back({device, family, format});
  }
  return all;
}

using enum WeightFormat;
using ::testing::ValuesIn;
INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, ValuesIn(cases(Device::kCpu, {kFloat32, kBFloat16, kFp8Block})),
                         name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, Conformance, ValuesIn(cases(Device::kCuda, {kBFloat16, kFp8Block})), name_of_case);

}  // namespace
}  // namespace headrace::testing
