// The pool operations on the CPU, against the definition and against one another.
#include "backend/cpu/delta_rule/delta_rule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <span>

#include "backend/cpu/reference_delta_rule.h"
#include "backend/cpu/region.h"
#include "backend/cpu/targets.h"

namespace headrace::delta_rule::testing {
namespace {

using Numbers = std::vector<int32_t>;

Indices indices(const Numbers& numbers) { return {numbers.data()}; }
Indices indices(const std::vector<int64_t>& numbers) { return {numbers.data(), /*wide=*/true}; }

// Random states, with random bytes between them if `padding` is not zero.
struct TestPool {
  TestPool(int slots, int heads, Type type = Type::kFloat32, int padding = 0, bool has_rings = false)
      : heads(heads),
        shape{.type = type,
              .slots = slots,
              .slot_stride = heads * (kStateValues + padding) + padding,
              .head_stride = kStateValues + padding,
              .ring_slot_bytes = heads * int64_t{sizeof(Ring)}},
        states(type, slots * shape.slot_stride),
        rings(has_rings ? slots * heads : 0) {
    states.randomize(9);
  }

  Pool view() {
    Pool pool = shape;
    pool.states = states.data();
    pool.rings = rings.empty() ? nullptr : rings.data();
    return pool;
  }

  int64_t offset(int slot, int head) const { return slot * shape.slot_stride + head * shape.head_stride; }

  std::vector<double> state(int slot, int head) const {
    std::vector<double> values(kStateValues);
    for (int i = 0; i < kStateValues; ++i) values[i] = states[offset(slot, head) + i];
    return values;
  }

  // All heads of a slot.
  std::vector<std::vector<double>> operator[](int slot) const {
    std::vector<std::vector<double>> all(heads);
    for (int head = 0; head < heads; ++head) all[head] = state(slot, head);
    return all;
  }

  void copy_slot(const TestPool& other, int slot) {
    for (int head = 0; head < heads; ++head) {
      const int size = bytes_of(shape.type);
      std::memcpy(states.data() + offset(slot, head) * size, other.states.data() + other.offset(slot, head) * size,
                  kStateValues * size);
    }
  }

  int heads;
  Pool shape;
  Array states;
  std::vector<Ring> rings;
};

// Each value is within its type's rounding, plus what fp32 arithmetic gathers on values of about 1.
::testing::AssertionResult near(const Array& actual, Type type, int64_t first, const std::vector<double>& expected) {
  const double rounding = type == Type::kFloat32 ? 0 : type == Type::kBFloat16 ? 0x1p-8 : 0x1p-11;
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (!(std::abs(actual[first + i] - expected[i]) <= rounding * std::abs(expected[i]) + 2e-6)) {
      return ::testing::AssertionFailure() << "value " << i << " is " << actual[first + i] << ", not " << expected[i];
    }
  }
  return ::testing::AssertionSuccess();
}

class DeltaRule : public ::testing::Test {
 protected:
  static constexpr float kUntouched = 7;

  // These return the outputs.
  Array decode(Operation operation, const Pool& pool, const Batch& batch, const TokenStates& token_states = {}) {
    Array out = complete(operation, pool, batch);
    cpu::delta_rule::decode(operation, token_states, threads_);
    return out;
  }

  Array prefill(Operation operation, const Pool& pool, const Batch& batch, const Snapshots& snapshots = {}) {
    Array out = complete(operation, pool, batch);
    cpu::delta_rule::prefill(operation, snapshots, threads_);
    return out;
  }

  // Decodes and prefills a ragged batch, keeping the state after every token.
  void expect_the_definition(const Settings& settings, Type state_type) {
    const Numbers starts = {0, 1, 1, 4, 4 + 2 * kRingTokens + 3};
    const Numbers slots = {2, 0, 3, 1};
    const Batch batch{.rows = 4, .tokens = starts.back(), .starts = indices(starts), .read = indices(slots)};
    const int longest = starts[4] - starts[3];
    const Inputs inputs(settings, batch.tokens);
    const TestPool before(batch.rows, settings.heads, state_type);

    TestPool pool = before;
    const int64_t row_stride = longest * settings.heads * kStateValues;
    Array kept(state_type, batch.rows * row_stride);
    const Array out = decode(inputs.operation(), pool.view(), batch, {longest, kept.data(), row_stride});
    for (int task = 0; task < batch.rows * settings.heads; ++task) {
      const int row = task / settings.heads;
      const int head = task % settings.heads;
      std::vector<double> state = before.state(slots[row], head);
      for (int token = starts[row]; token < starts[row + 1]; ++token) {
        ASSERT_TRUE(
            near(out, settings.type, (token * settings.heads + head) * kHeadSize, inputs.step(token, head, state)));
        const int64_t in_row = ((token - starts[row]) * settings.heads + head) * kStateValues;
        ASSERT_TRUE(near(kept, state_type, row * row_stride + in_row, state)) << "token " << token;
      }
      ASSERT_TRUE(near(pool.states, state_type, pool.offset(slots[row], head), state)) << "row " << row;
    }

    TestPool prefilled = before;
    EXPECT_TRUE(prefill(inputs.operation(), prefilled.view(), batch) == out);
    EXPECT_TRUE(prefilled.states == pool.states);
  }

 private:
  static Array complete(Operation& operation, const Pool& pool, const Batch& batch) {
    Array out(operation.type, batch.tokens * operation.heads * kHeadSize);
    out.randomize(0, 0, kUntouched);
    operation.out = {out.data(), operation.heads * kHeadSize};
    operation.pool = pool;
    operation.batch = batch;
    return out;
  }

  cpu::ThreadPool threads_{2};
};

TEST_F(DeltaRule, EveryGateAndHeadRatioMatchesTheDefinitionOnEveryTarget) {
  const Settings all[] = {{},
                          {.lower_bound = -5},
                          {.heads = 6, .per_channel = false},
                          {.decay_spread = 300},
                          {.lower_bound = -5, .decay_spread = 300},
                          {.heads = 4, .per_channel = false, .decay_spread = 300},
                          {.heads = 4, .prepared = true},
                          {.per_channel = false, .prepared = true}};
  cpu::for_each_target([&] {
    for (const Settings& settings : all) {
      SCOPED_TRACE(&settings - all);
      expect_the_definition(settings, Type::kFloat32);
    }
  });
}

TEST_F(DeltaRule, SixteenBitTypesRoundOnlyWhatIsWritten) {
  cpu::for_each_target([&] {
    expect_the_definition({.type = Type::kBFloat16}, Type::kBFloat16);
    expect_the_definition({.type = Type::kFloat16, .per_channel = false}, Type::kFloat32);
  });
}

TEST_F(DeltaRule, ANanDecayIsNotMistakenForForgetting) {
  const Inputs inputs({}, 1);
  Operation operation = inputs.operation();
  const float log_rates[] = {NAN, 0};
  operation.decay.log_rate = log_rates;
  const Array out = decode(operation, TestPool(1, 2).view(), {.rows = 1, .tokens = 1});
  EXPECT_TRUE(std::isnan(out[0]));
  EXPECT_TRUE(std::isfinite(out[kHeadSize]));
}

TEST_F(DeltaRule, AStridedPoolEqualsADenseOneAndOnlyWrittenSlotsChange) {
  const Inputs inputs({}, 12);
  // Rows 0 to 2 share a read slot. Row 2 writes nothing, and rows 4 and 5 are skipped.
  const std::vector<int64_t> read = {1, 1, 1, 4, -1, (int64_t{1} << 32) + 1};
  const Numbers write = {0, 3, 6, 4, 2, 5};
  const Batch batch{.rows = 6, .tokens = 12, .read = indices(read), .write = indices(write)};
  for (const Type type : {Type::kFloat32, Type::kBFloat16}) {
    TestPool strided(6, 2, type, 24);
    TestPool expected = strided;
    TestPool dense(6, 2, type);
    for (int slot = 0; slot < 6; ++slot) dense.copy_slot(strided, slot);

    const Array out = decode(inputs.operation(), strided.view(), batch);
    EXPECT_TRUE(decode(inputs.operation(), dense.view(), batch) == out);
    for (const int slot : {0, 3, 4}) {
      EXPECT_TRUE(dense[slot] != expected[slot]) << slot;
      expected.copy_slot(dense, slot);
    }
    EXPECT_TRUE(strided.states == expected.states);
    for (int64_t i = 0; i < out.size(); ++i) ASSERT_EQ(out[i] == kUntouched, i >= out.size() / 6 * 4) << i;
  }
}

TEST_F(DeltaRule, ReachesSlotsBeyondFourGibibytes) {
  const Inputs inputs({.heads = 1, .key_heads = 1}, 3);
  TestPool small(1, 1);
  decode(inputs.operation(), small.view(), {.rows = 1, .tokens = 3, .from_zero = true});

  constexpr int64_t kFar = (int64_t{1} << 31) + kStateValues;  // In values, of which there are more than an int counts.
  const cpu::Region region((kFar + kStateValues) * sizeof(float));
  const Pool pool{.states = region.data(), .slots = kFar / kStateValues + 1, .slot_stride = kStateValues};
  const Numbers last = {kFar / kStateValues};
  decode(inputs.operation(), pool, {.rows = 1, .tokens = 3, .read = indices(last)});
  EXPECT_EQ(std::memcmp(region.data() + kFar * sizeof(float), small.states.data(), kStateValues * sizeof(float)), 0);
}

TEST_F(DeltaRule, AReadOnlyCallWritesOnlyTheTokensStates) {
  const Inputs inputs({}, 3);
  TestPool pool(3, 2);
  TestPool expected = pool;
  const Numbers targets = {2, -1, 1};
  decode(inputs.operation(), pool.view(), {.rows = 1, .tokens = 3, .read_only = true},
         {.tokens = 3, .slots = indices(targets)});
  for (const int token : {0, 2}) {
    const Numbers write = {targets[token]};
    decode(inputs.operation(), expected.view(), {.rows = 1, .tokens = token + 1, .write = indices(write)});
  }
  EXPECT_TRUE(pool.states == expected.states);
}

TEST_F(DeltaRule, WildIndicesStayInsideTheViews) {
  const Inputs inputs({}, 6);
  const Numbers starts = {INT_MIN, 2, INT_MAX, -5};
  const Numbers slots = {1, 2, 3};
  const Numbers positions = {INT_MAX, INT_MIN, 100};
  const Numbers ends = {INT_MAX, 3, INT_MIN};
  const Numbers snapshot_slots = {1, 4, -1};
  TestPool pool(5, 2, Type::kFloat32, 0, true);
  const TestPool before = pool;
  Pool inner = pool.view();
  inner.slots = 4;
  const Batch batch{
      .rows = 3, .tokens = 6, .starts = indices(starts), .read = indices(slots), .positions = indices(positions)};
  decode(inputs.operation(), inner, batch);
  prefill(inputs.operation(), inner, batch, {3, indices(ends), indices(snapshot_slots)});
  for (const int slot : {0, 4}) {
    EXPECT_TRUE(pool[slot] == before[slot]);
    const std::span rings = std::as_bytes(std::span(pool.rings).subspan(2 * slot, 2));
    EXPECT_TRUE(std::ranges::all_of(rings, [](std::byte byte) { return byte == std::byte{0}; }));
  }
}

TEST_F(DeltaRule, PrefillReadsThroughPendingRecordsAndItsSnapshotsCanBeResumed) {
  constexpr int kDecoded = 3;
  constexpr int kSnapshot = 14;
  constexpr int kEnd = 40;
  const Inputs inputs({.heads = 4, .per_channel = false}, kEnd);
  TestPool plain(1, 4);
  prefill(inputs.operation(), plain.view(), {.rows = 1, .tokens = kEnd, .from_zero = true});

  TestPool pool(2, 4, Type::kFloat32, 0, true);
  const Numbers numbers = {0, 1, kDecoded, kSnapshot, kSnapshot - kDecoded};
  const auto one = [&](int number) { return Indices{&*std::ranges::find(numbers, number)}; };
  const uint8_t has_state = 0;
  decode(inputs.operation(), pool.view(),
         {.rows = 1, .tokens = kDecoded + 2, .positions = one(0), .has_state = &has_state});
  prefill(inputs.operation(kDecoded), pool.view(), {.rows = 1, .tokens = kEnd - kDecoded, .positions = one(kDecoded)},
          {1, one(kSnapshot - kDecoded), one(1)});
  prefill(inputs.operation(kSnapshot), pool.view(),
          {.rows = 1, .tokens = kEnd - kSnapshot, .read = one(1), .positions = one(kSnapshot)});
  EXPECT_TRUE(pool[0] == plain[0]);
  EXPECT_TRUE(pool[1] == plain[0]);
  for (const Ring& ring : pool.rings) EXPECT_EQ(ring.position, kEnd);
}

// Each step drafts up to a ringful of tokens and keeps any number of them. Now and then the sequence changes slots.
TEST_F(DeltaRule, AfterTenThousandStepsOfRandomAcceptanceTheRingEqualsStepByStepDecoding) {
  constexpr int kSupply = 500;
  const Inputs inputs({.heads = 1, .key_heads = 1}, kSupply + kRingTokens);
  TestPool ringed(2, 1, Type::kFloat32, 0, true);
  TestPool plain(1, 1);
  plain.copy_slot(ringed, 0);

  Numbers read = {0};
  Numbers write = {0};
  Numbers position = {0};
  Batch batch{.rows = 1, .read = indices(read), .write = indices(write), .positions = indices(position)};
  uint64_t draws = 0;
  const auto below = [&](int end) { return static_cast<int>(random_bits(5, draws++) % end); };
  for (int step = 0; step < 10'000; ++step) {
    const int first = below(kSupply);
    batch.tokens = 1 + below(kRingTokens);
    if (below(50) == 0) write[0] = 1 - read[0];
    const Array drafted = decode(inputs.operation(first), ringed.view(), batch);

    const int accepted = below(batch.tokens + 1);
    for (int token = 0; token < accepted; ++token) {
      const Array out = decode(inputs.operation(first + token), plain.view(), {.rows = 1, .tokens = 1});
      constexpr int kBytes = kHeadSize * sizeof(float);
      ASSERT_EQ(std::memcmp(drafted.data() + token * kBytes, out.data(), kBytes), 0) << "step " << step;
    }
    position[0] += accepted;
    read[0] = write[0];
  }
  batch.tokens = 0;
  decode(inputs.operation(), ringed.view(), batch);
  EXPECT_TRUE(ringed[read[0]] == plain[0]);
  EXPECT_EQ(ringed.rings[read[0]].position, position[0]);
}

TEST_F(DeltaRule, PlainDecodingWritesTheCheckpointOnlyWhenTheRingIsFull) {
  const Inputs inputs({}, 2 * kRingTokens + 1);
  TestPool pool(1, 2, Type::kFloat32, 0, true);
  for (Numbers position = {0}; position[0] <= 2 * kRingTokens; ++position[0]) {
    const Array before = pool.states;
    decode(inputs.operation(position[0]), pool.view(), {.rows = 1, .tokens = 1, .positions = indices(position)});
    EXPECT_EQ(pool.states != before, position[0] > 0 && position[0] % kRingTokens == 0) << position[0];
  }
}

}  // namespace
}  // namespace headrace::delta_rule::testing
