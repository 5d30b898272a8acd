// What every back end must do at the ends of its range: the smallest one, the largest step, and tied experts.
#include <gtest/gtest.h>

#if HEADRACE_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>

#include "backend/subject.h"

namespace headrace::testing {
namespace {

Scores score_in_steps(Rig rig, std::span<const Token> text, int step_tokens) {
  Sequence& sequence = rig.seat(0, text, forcing(5));
  while (sequence.position < std::ssize(text)) rig.run({sequence.prefill(step_tokens)});
  return rig.finish_alone(sequence, 20);
}

// Of the whole GPU, so nothing else may run on it. The CPU has no such figure.
size_t free_bytes([[maybe_unused]] Device device) {
  size_t free = 0;
#if HEADRACE_CUDA
  size_t total = 0;
  if (device == Device::kCuda) {
    EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  }
#endif
  return free;
}

using Extremes = Subject;

TEST_P(Extremes, OneLaneAndOneTokenAStepAgreeWithAnOrdinaryBackEnd) {
  const std::vector<Token> text = random_tokens(150, 11);
  const BackendOptions smallest{.max_num_seqs = 1, .max_num_batched_tokens = 1, .poison = Poison::kNan};
  const Scores actual = score_in_steps({device, model, smallest}, text, 1);
  const Scores expected =
      score_in_steps({device, model, {.max_num_seqs = 20, .max_num_batched_tokens = 384}}, text, 150);
  expect_agreement("one token a step", actual, expected);
}

// Only the experts that are picked can affect the result, so the others may be replaced.
TEST_P(Extremes, EqualRouterScoresPickTheLowestExperts) {
  if (expert_blocks(model).empty()) GTEST_SKIP() << "no experts";
  for (Experts* block : expert_blocks(model)) {
    block->router.values = RandomValues{};
    if (block->selection_bias) block->selection_bias->values = RandomValues{};
  }
  Model others_replaced = model;
  for (Experts* block : expert_blocks(others_replaced)) {
    std::fill(block->routed.begin() + block->active, block->routed.end(), block->routed.front());
  }
  Model last_pick_replaced = model;
  for (Experts* block : expert_blocks(last_pick_replaced)) block->routed[block->active - 1] = block->routed.back();

  for (const int step_tokens : {3, 60}) {  // On either side of where the GPU changes kernels.
    const auto score = [&](const Model& of) {
      return score_in_steps({device, of, {.max_num_seqs = 1, .max_num_batched_tokens = 64}}, random_tokens(60, 12),
                            step_tokens);
    };
    const Scores tied = score(model);
    EXPECT_TRUE(identical(score(others_replaced), tied)) << step_tokens << " tokens a step";
    EXPECT_FALSE(identical(score(last_pick_replaced), tied)) << step_tokens << " tokens a step";
  }
}

// Every step has all the lanes and all the tokens, and the last one fills the last page of every lane.
TEST_P(Extremes, TheLargestStepRunsOnAFullCacheAndTakesNoMemory) {
  constexpr int kRowTokens = 32;
  static_assert(kTinyPositions % kRowTokens == 0);
  const int lanes = device == Device::kCuda ? BackendOptions{}.max_num_seqs : 4;
  Rig rig(device, model, {.max_num_seqs = lanes, .max_num_batched_tokens = lanes * kRowTokens});
  const size_t free_at_start = free_bytes(device);

  const Sampling sampling{.distribution = {.top_k = 50, .top_p = 0.9F, .penalties = {1.5F, 1, 1}}};
  for (int lane = 0; lane < lanes; ++lane) {
    const std::vector<Token> output = random_tokens(kRowTokens, lanes + lane);
    rig.seat(lane, random_tokens(kTinyPositions - kRowTokens, lane), sampling, output).top_logprobs = kMaxTopLogprobs;
  }
  while (rig[0].position < kTinyPositions) {
    std::vector<Row> rows(lanes);
    for (int lane = 0; lane < lanes; ++lane) rows[lane] = rig[lane].prefill(kRowTokens);
    rig.run(rows);
  }

  EXPECT_EQ(free_bytes(device), free_at_start);
  const Scores scores = rig.all_scores();
  EXPECT_EQ(std::ssize(scores), lanes * kTinyPositions);
  EXPECT_TRUE(std::ranges::all_of(
      scores, [](const ScoredToken& score) { return score.finite && score.top_count == kMaxTopLogprobs; }));
}

using ::testing::ValuesIn;
INSTANTIATE_TEST_SUITE_P(Cpu, Extremes, ValuesIn(published_cases(Device::kCpu)), name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, Extremes, ValuesIn(published_cases(Device::kCuda)), name_of_case);

}  // namespace
}  // namespace headrace::testing
