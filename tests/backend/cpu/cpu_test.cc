// What is particular to the CPU back end: its instruction sets, weight packing, passes and threads.
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <map>

#include "backend/cpu/executor.h"
#include "backend/cpu/machine.h"
#include "backend/cpu/targets.h"
#include "backend/cpu/weight_store.h"
#include "backend/rig.h"
#include "backend/script.h"
#include "backend/states.h"
#include "backend/tiny_models.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

using testing::Family;
using testing::Rig;
using testing::Scores;

// Rounds to nearest even in a format with `bits` significant bits, whose smallest normal number is 2^least_exponent.
double rounded(double value, int bits, int least_exponent) {
  const double unit = std::ldexp(1, std::max(std::ilogb(value), least_exponent) - bits + 1);
  return std::nearbyint(value / unit) * unit;
}

// A weight's values as weights.h defines each format.
std::vector<double> values_in_format(const Weight& weight) {
  const std::vector<float> raw = read_vector(weight);
  const auto block_of = [&](int i) { return std::pair(i / weight.cols / kScaleBlock, i % weight.cols / kScaleBlock); };
  std::map<std::pair<int, int>, float> largest;
  for (int i = 0; i < weight.size(); ++i) largest[block_of(i)] = std::max(largest[block_of(i)], std::abs(raw[i]));
  std::vector<double> values(raw.begin(), raw.end());
  for (int i = 0; i < weight.size(); ++i) {
    const float scale = fp8_scale(largest[block_of(i)]);
    if (weight.format == WeightFormat::kBFloat16) values[i] = rounded(raw[i], 8, -126);
    if (weight.format == WeightFormat::kFp8Block) values[i] = scale * rounded(raw[i] / scale, 4, -6);
  }
  return values;
}

TEST(Matmul, EveryFormatMatchesDoublePrecisionAtRaggedSizes) {
  constexpr int kOutputs = 131;
  constexpr int kInputs = Workspace::kDepth + 133;
  // Magnitudes span FP8's subnormal numbers, one row of blocks is far larger, and the first block is all zero.
  std::vector<float> raw(kOutputs * kInputs);
  for (int i = 0; i < std::ssize(raw); ++i) {
    const bool is_last_band = i / kInputs >= kScaleBlock;
    const int exponent = (is_last_band ? 9 : 0) - static_cast<int>(random_bits(1, i) % 20);
    raw[i] = !is_last_band && i % kInputs < kScaleBlock ? 0 : std::ldexp(random_unit(2, i) - 0.5F, exponent);
  }

  for (const WeightFormat format : {WeightFormat::kFloat32, WeightFormat::kBFloat16, WeightFormat::kFp8Block}) {
    const Weight weight{.rows = kOutputs,
                        .cols = kInputs,
                        .format = format,
                        .values = StoredValues{DType::kFloat32, reinterpret_cast<const std::byte*>(raw.data())}};
    const std::vector<double> exact = values_in_format(weight);
    Executor executor(2);
    WeightStore store(DType::kBFloat16);
    const Matrix* matrix = store.add(weight);
    store.load(executor.pool(), false, {});
    ScratchPlan plan;
    const Buffer in_buffer = plan.add(kInputs, kInputs);
    const Buffer out_buffer = plan.add(kInputs, kOutputs);
    executor.allocate(plan.bytes());
    const Rows in = executor.rows(in_buffer);
    const Rows out = executor.rows(out_buffer);

    // Token t picks out input t, and so shows a single weight; token 0 sums small whole multiples of all of them.
    for (int input = 0; input < kInputs; ++input) {
      in[input][input] = 1;
      in[0][input] = static_cast<float>(input % 7 - 3);
    }
    for_each_target([&] {
      executor.multiply({{matrix, in, out, kInputs}});
      for (int output = 0; output < kOutputs; ++output) {
        double sum = 0;
        double magnitude = 0;
        for (int input = 0; input < kInputs; ++input) {
          const double value = exact[output * kInputs + input];
          if (input > 0) {
            ASSERT_FLOAT_EQ(out[input][output], static_cast<float>(value)) << output << ", " << input;
          }
          sum += value * in[0][input];
          magnitude += std::abs(value * in[0][input]);
        }
        ASSERT_NEAR(out[0][output], sum, 1e-6 * magnitude) << output;
      }
    });
  }
}

// The values that a product finds in a matrix, [input][output], from one input at a time.
std::vector<float> probe(const Weight& weight, DType activations) {
  Executor executor(2);
  WeightStore store(activations);
  const Matrix* matrix = store.add(weight);
  store.load(executor.pool(), false, {});
  ScratchPlan plan;
  const Buffer in = plan.add(weight.cols, weight.cols);
  const Buffer out = plan.add(weight.cols, weight.rows);
  executor.allocate(plan.bytes());
  for (int input = 0; input < weight.cols; ++input) executor.rows(in)[input][input] = 1;
  executor.multiply({{matrix, executor.rows(in), executor.rows(out), weight.cols}});
  std::vector<float> values;
  for (int input = 0; input < weight.cols; ++input) {
    values.insert(values.end(), executor.rows(out)[input], executor.rows(out)[input] + weight.rows);
  }
  return values;
}

TEST(Matmul, StoredBFloat16IsPackedUnchangedAtRaggedSizes) {
  constexpr int kOutputs = 149;
  for (const int inputs : {2, 70, 71}) {
    std::vector<uint16_t> bits(kOutputs * inputs);
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = 0x3000 + i;
    const Weight weight{.rows = kOutputs,
                        .cols = inputs,
                        .format = WeightFormat::kBFloat16,
                        .values = StoredValues{DType::kBFloat16, reinterpret_cast<const std::byte*>(bits.data())}};
    const std::vector<float> expected = read_vector(weight);
    for_each_target([&] {
      const std::vector<float> found = probe(weight, DType::kBFloat16);
      for (int i = 0; i < weight.size(); ++i) ASSERT_EQ(found[i % inputs * kOutputs + i / inputs], expected[i]) << i;
    });
  }
}

// Each count of tokens has its own tiles, and the smallest ones decode packed weights in their registers.
TEST(Matmul, ATokensBitsDoNotDependOnHowManyOthersThereAre) {
  constexpr int kOutputs = 131;
  constexpr int kInputs = Workspace::kDepth + 2 * kScaleGroup;
  constexpr int kTokens = 13;
  Executor executor(2);
  ScratchPlan plan;
  const Buffer in_buffer = plan.add(kTokens, kInputs);
  const Buffer out_buffer = plan.add(2 * kTokens, kOutputs);
  executor.allocate(plan.bytes());
  const Rows in = executor.rows(in_buffer);
  const Rows among_all = executor.rows(out_buffer);
  const Rows among_few = among_all.from(kTokens);
  for (int i = 0; i < kTokens * in.stride; ++i) in.data[i] = random_unit(1, i) - 0.5F;

  using enum WeightFormat;
  for (const WeightFormat format : {kFloat32, kBFloat16, kFp8Block, kFp8Channel, kInt4, kMxfp4}) {
    for (const DType activations : {DType::kFloat32, DType::kBFloat16}) {
      const Weight weight{.rows = kOutputs, .cols = kInputs, .format = format, .values = RandomValues{2, 0, 1}};
      WeightStore store(activations);
      const Matrix* matrix = store.add(weight);
      store.load(executor.pool(), false, {});
      for_each_target([&] {
        executor.multiply({{matrix, in, among_all, kTokens}});
        for (int tokens = 1; tokens < kTokens; ++tokens) {
          executor.multiply({{matrix, in, among_few, tokens}});
          ASSERT_TRUE(std::equal(among_few[0], among_few[tokens], among_all[0]))
              << static_cast<int>(format) << ", " << tokens;
        }
      });
    }
  }
}

TEST(Matmul, PackedFormatsDecodeEveryCodeUnderItsOwnScale) {
  constexpr int kOutputs = 131;
  constexpr int kInputs = Workspace::kDepth + 2 * kScaleGroup;
  using enum WeightFormat;
  for (const WeightFormat format : {kFp8Block, kFp8Channel, kInt4, kMxfp4}) {
    std::vector<std::byte> codes(code_bytes(format, kOutputs * kInputs));
    std::vector<std::byte> scales(scale_bytes(format, kOutputs, kInputs));
    for (size_t i = 0; i < codes.size(); ++i) {
      const uint8_t code = random_bits(1, i);
      codes[i] = std::byte(is_fp8(format) && (code & 0x7F) == 0x7F ? 0 : code);
    }
    // As the top byte of a float, or as an exponent, each of these makes a moderate scale.
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = std::byte(56 + random_bits(2, i) % 16);
    const Weight weight{.rows = kOutputs,
                        .cols = kInputs,
                        .format = format,
                        .values = PackedValues{format, codes.data(), scales.data()}};
    const std::vector<float> expected = read_vector(weight);
    for_each_target([&] {
      for (const DType activations : {DType::kFloat32, DType::kBFloat16}) {
        const std::vector<float> found = probe(weight, activations);
        for (int i = 0; i < weight.size(); ++i) {
          ASSERT_EQ(found[i % kInputs * kOutputs + i / kInputs], expected[i]) << static_cast<int>(format) << ", " << i;
        }
      }
    });
  }
}

TEST(Matmul, ANanCodeOrScaleShowsInItsOutput) {
  const std::vector codes(kScaleGroup, std::byte{0x7F});
  const auto first_value = [&](WeightFormat format, const auto& scale) {
    const PackedValues values{format, codes.data(), reinterpret_cast<const std::byte*>(&scale)};
    return probe({.rows = 1, .cols = kScaleGroup, .format = format, .values = values}, DType::kBFloat16).front();
  };
  EXPECT_THAT(first_value(WeightFormat::kFp8Block, 1.0F), ::testing::IsNan());
  EXPECT_THAT(first_value(WeightFormat::kFp8Channel, 1.0F), ::testing::IsNan());
  EXPECT_THAT(first_value(WeightFormat::kMxfp4, uint8_t{255}), ::testing::IsNan());
  EXPECT_EQ(first_value(WeightFormat::kMxfp4, uint8_t{0}), -6 * 0x1p-127F);
}

TEST(Exponential, IsWithinOneUnitInTheLastPlaceAndKeepsItsLimits) {
  std::vector<float> x(10'001);
  for (size_t i = 0; i < x.size(); ++i) x[i] = 175 * random_unit(1, i) - 87;
  const std::vector<float> limits = {-INFINITY, -100, 0, NAN, INFINITY};
  for_each_target([&] {
    std::vector<float> powers(x.size());
    exponentiate(x, 0, 1, powers.data());
    for (size_t i = 0; i < x.size(); ++i) ASSERT_NEAR(powers[i] / std::exp(double{x[i]}), 1, 0x1p-23) << x[i];
    exponentiate(limits, 0, 1, powers.data());
    EXPECT_THAT(std::span(powers).first(4), ::testing::ElementsAre(0, 0, 1, ::testing::IsNan()));
    EXPECT_TRUE(powers[4] > 1e38F && std::isfinite(powers[4]));
  });
}

Scores run_text(const Model& model) {
  Rig rig(Device::kCpu, model, {.max_num_seqs = 1, .poison = Poison::kNan});
  return rig.finish_alone(rig.seat(0, testing::random_tokens(150, 1), testing::forcing(3)), 3);
}

// Logits have a deviation of 2. The bounds allow some ten times the relative rounding of each format for BF16 and a few
// times for FP8, which rounds weights only.
TEST(Targets, AllStayCloseToFp32) {
  const std::pair<WeightFormat, double> bounds[] = {
      {WeightFormat::kFloat32, 1e-5}, {WeightFormat::kBFloat16, 0.04}, {WeightFormat::kFp8Block, 0.25}};
  for (const Family family : {Family::kDense, Family::kHybrid, Family::kGated, Family::kKimiK3}) {
    const Scores expected = run_text(testing::tiny_model(family, WeightFormat::kFloat32));
    for (const auto& bound : bounds) {
      const Model model = testing::tiny_model(family, bound.first);
      for_each_target([&] { EXPECT_LT(testing::mean_error(run_text(model), expected, model), bound.second); });
    }
  }
}

TEST(Passes, AStepOfManyPassesEqualsManySteps) {
  constexpr int kLanes = 9;
  const Model model = testing::tiny_model(Family::kHybrid, WeightFormat::kBFloat16);
  Rig rig(Device::kCpu, model, {.max_num_seqs = kLanes, .poison = Poison::kNan});
  const auto seat = [&](int lane) { return rig.seat(lane, testing::random_tokens(200, lane)).prefill(); };
  for (int lane = 0; lane < kLanes; ++lane) rig.run({seat(lane)});
  const Scores expected = rig.all_scores();

  std::vector<Row> rows(kLanes);
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = seat(lane);
  EXPECT_EQ(rig.run(rows).distinct_experts, 16);
  EXPECT_TRUE(testing::identical(rig.all_scores(), expected));
}

// A pass has 768 tokens, so it ends five tokens into the row of lane 109. Drafting takes several passes too.
TEST(Passes, ARowAtTheEdgeOfAPassDraftsAndSnapshotsAsItDoesAlone) {
  constexpr int kLanes = 111;
  constexpr int kEdgeLane = 109;
  constexpr int kRowTokens = 7;
  for (const auto kind : {testing::DrafterKind::kMtp, testing::DrafterKind::kDspark}) {
    const Model model = testing::tiny_model(Family::kMixed, WeightFormat::kBFloat16, kind);
    Rig rig(Device::kCpu, model, {.max_num_seqs = kLanes + 1, .max_drafts = kMaxDrafts, .trace_drafts = true});
    const std::vector<Snapshot> snapshots = {{5, rig.seat(kLanes, {}).state}};
    const auto run = [&](int first_lane) {
      testing::Script script(rig, model);
      for (int step = 0; step < 3; ++step) {
        const testing::Attempt attempt{testing::Attempt::Kind::kLong, kRowTokens - 1, 2, kMaxDrafts};
        std::vector<Row> rows;
        for (int lane = first_lane; lane < kLanes; ++lane) {
          if (step == 0) script.seat(lane, kRowTokens);
          rows.push_back(step == 0 ? script.prefill(lane, kRowTokens, kMaxDrafts) : script.decode(lane, attempt));
          if (step == 0 && lane == kEdgeLane) rows.back().snapshots = snapshots;
        }
        rig.run(rows);
      }
      EXPECT_TRUE(script.was_followed());
      Scores scores = rig[kEdgeLane].scores;
      for (const auto& [anchor, proposal] : rig[kEdgeLane].proposals) scores.push_back(proposal.back().draw);
      return std::pair(scores, testing::read_states(rig.backend(), model, snapshots[0].state, 5).front());
    };
    const auto [scores, snapshot] = run(0);
    const auto [scores_alone, snapshot_alone] = run(kEdgeLane);
    EXPECT_TRUE(testing::identical(scores, scores_alone));
    EXPECT_TRUE(snapshot.matrices == snapshot_alone.matrices && snapshot.window == snapshot_alone.window);
  }
}

TEST(ThreadPool, RunsEachTaskOnceEvenWithMoreThreadsThanCores) {
  ThreadPool pool(7);
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<int> runs(loop % 23);
    pool.run(static_cast<int>(runs.size()),
             [&](int task, int thread) { runs[task] += thread < pool.size() ? 1 : 100; });
    ASSERT_THAT(runs, ::testing::Each(1));
  }
}

TEST(Threads, FollowOmpNumThreadsAndChangeNoBit) {
  const Model model = testing::tiny_model(Family::kHybrid, WeightFormat::kBFloat16);
  setenv("OMP_NUM_THREADS", "1", 1);
  const Scores expected = run_text(model);
  setenv("OMP_NUM_THREADS", "5,2", 1);
  EXPECT_EQ(usable_threads(), 5);
  EXPECT_TRUE(testing::identical(run_text(model), expected));
  for (const char* bad : {"0", "-1", "many", "2x"}) {
    setenv("OMP_NUM_THREADS", bad, 1);
    EXPECT_THROW(usable_threads(), SetupError) << bad;
  }
  unsetenv("OMP_NUM_THREADS");
}

}  // namespace
}  // namespace headrace::cpu
