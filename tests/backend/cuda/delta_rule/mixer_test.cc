#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "backend/cuda/delta_rule/device_layer.h"

namespace headrace::cuda {
namespace {

using namespace headrace::delta_rule;
using State = reference::Mixer::State;

constexpr int kNoState = DeviceRow::kNoState;

// Of relative errors. Rounding to BF16 costs up to 2e-3, and independent roundings add as squares.
struct Tolerance {
  double output, state;
};

// Decoding rounds only its output. In prefill about ten operands are rounded between the inputs and an output.
constexpr Tolerance kDecodeTolerance{2.5e-3, 2e-5};
constexpr Tolerance kPrefillTolerance{7e-3, 6e-3};

enum class Phase { kDecode, kPrefill };

struct RowPlan {
  int tokens;
  int read_slot;
  int write_slot;
  std::map<int, int> snapshots = {};  // Slots for the state after so many of the tokens.
};

// One step on the device, and its comparison with the reference. Every slot that a row reads starts with a random
// checkpoint and pending records. All other memory starts as NaN: the arena, the workspace, the output, and the tokens
// of no live row.
class Scenario {
 public:
  struct Result {
    std::vector<bf16> out;
    std::vector<std::byte> pages;
  };

  Scenario(Phase phase, const reference::MixerShape& shape, const std::vector<RowPlan>& plans)
      : layer(shape), phase_(phase) {
    tokens_ = phase == Phase::kPrefill ? 5 : 0;  // As if decoding rows came first.
    for (const RowPlan& plan : plans) {
      rows_.push_back({.first_token = tokens_,
                       .token_count = plan.tokens,
                       .position = position_of(plan.read_slot),
                       .read_state = plan.read_slot == kNoState ? kNoState : plan.read_slot * kSlotPages,
                       .write_state = plan.write_slot * kSlotPages,
                       .first_snapshot = static_cast<int>(snapshots_.size()),
                       .snapshot_count = static_cast<int>(plan.snapshots.size())});
      for (const auto& [tokens, slot] : plan.snapshots) {
        snapshots_.push_back({rows_.back().position + tokens, slot * kSlotPages});
        slots_ = std::max(slots_, slot + 1);
      }
      tokens_ += plan.tokens > 0 ? plan.tokens : 3;
      max_row_tokens_ = std::max(max_row_tokens_, plan.tokens);
      slots_ = std::max({slots_, plan.read_slot + 1, plan.write_slot + 1});
      if (plan.tokens > 0 && plan.read_slot != kNoState) filled_slots_.insert(plan.read_slot);
    }
    projected_.assign(tokens_ * layer.projected_stride(), bf16(NAN));
    for (size_t row = 0; row < rows_.size(); ++row) {
      const auto values = random_vector<bf16>(inputs(row).size(), 100 + row, 1.5F);
      std::ranges::copy(values, inputs(row).begin());
    }
  }

  // [token][layer.projected_stride()]
  std::span<bf16> inputs(size_t row) {
    return std::span(projected_)
        .subspan(rows_[row].first_token * layer.projected_stride(), rows_[row].token_count * layer.projected_stride());
  }

  Result run(int workspace_byte = 0xFF) const {
    const std::vector<std::byte> pages = initial_pages();
    const size_t first_byte = first_page * page_bytes();
    DeviceArray<std::byte> arena(first_byte + pages.size());
    arena.upload(pages, first_byte);
    std::vector<Page> page_lists(slots_ * kSlotPages);
    for (size_t i = 0; i < page_lists.size(); ++i) page_lists[i] = Page(first_page + page_at(i));

    const int count = rows_.size();
    DeviceArray<std::byte> workspace(delta_rule_workspace_bytes(layer.heads, {.rows = count, .tokens = tokens_}));
    workspace.fill_bytes(workspace_byte);
    const DeviceDeltaRule weights(layer);
    const DeviceArray<Page> device_page_lists(page_lists);
    const DeviceArray<DeviceRow> device_rows(rows_);
    const DeviceArray<DeviceSnapshot> device_snapshots(snapshots_);
    const DeviceArray<bf16> projected(projected_);
    const DeviceArray<bf16> out(tokens_ * out_stride());
    DeltaRuleArgs args = weights.args();
    args.arena = {.base = arena.data(), .page_bytes = page_bytes()};
    args.state_index = kStateIndex;
    args.projected = {projected.data(), layer.projected_stride()};
    args.out = {out.data(), out_stride()};
    args.workspace = workspace.data();
    check(cudaDeviceSynchronize());
    const auto mix = phase_ == Phase::kDecode ? delta_rule_decode : delta_rule_prefill;
    mix(args,
        {device_rows.data(), device_page_lists.data(), count, rows_.data(), max_row_tokens_, tokens_,
         device_snapshots.data(), snapshots_.data()},
        nullptr);
    return {out.download(), arena.download(first_byte, pages.size())};
  }

  void expect_row_matches(const Result& result, size_t index, Tolerance tolerance) const {
    SCOPED_TRACE(testing::Message() << "row " << index << " of " << rows_[index].token_count << " tokens");
    const DeviceRow& row = rows_[index];
    State state = row.read_state == kNoState
                      ? layer.zero_state()
                      : read_state(random_page(row.read_state / kSlotPages).data(), row.position);
    const auto expect_state_in = [&](int list, int position) {
      const State written = read_state(&result.pages[page_offset(list)], position);
      EXPECT_LT(relative_error(written.matrices, state.matrices), tolerance.state) << "at " << position;
      EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(written.window)), std::as_bytes(std::span(state.window))))
          << "at " << position;
    };
    std::vector<double> expected;
    std::vector<bf16> actual;
    for (int token = row.first_token; token < row.first_token + row.token_count; ++token) {
      layer.advance(state, &projected_[token * layer.projected_stride()], expected);
      std::copy_n(&result.out[token * out_stride()], layer.channels, std::back_inserter(actual));
      const int position = row.position + token + 1 - row.first_token;
      // Decoding can be rolled back to any token.
      if (phase_ == Phase::kDecode || position == row.position + row.token_count)
        expect_state_in(row.write_state, position);
      for (const DeviceSnapshot& snapshot : std::span(snapshots_).subspan(row.first_snapshot, row.snapshot_count)) {
        if (snapshot.position == position) expect_state_in(snapshot.state, position);
      }
    }
    EXPECT_LT(relative_error(actual, expected), tolerance.output);
  }

  void expect_nothing_else_written(Result result) const {
    const std::vector<std::byte> before = initial_pages();
    const std::span out_bytes = std::as_writable_bytes(std::span(result.out));
    const auto restore = [&](int list) {
      std::copy_n(&before[page_offset(list)], layer.page.bytes(sizeof(bf16)), &result.pages[page_offset(list)]);
    };
    for (const DeviceSnapshot& snapshot : snapshots_) restore(snapshot.state);
    for (const DeviceRow& row : rows_) {
      if (row.token_count == 0) continue;
      restore(row.write_state);
      for (int token = row.first_token; token < row.first_token + row.token_count; ++token) {
        std::fill_n(&out_bytes[token * out_stride() * sizeof(bf16)], layer.channels * sizeof(bf16), kPoison);
      }
    }
    EXPECT_TRUE(result.pages == before);
    EXPECT_EQ(std::ranges::count(out_bytes, kPoison), std::ssize(out_bytes));
  }

  void expect_matches(Tolerance tolerance) const {
    const Result result = run();
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (rows_[row].token_count > 0) expect_row_matches(result, row, tolerance);
    }
    expect_nothing_else_written(result);
  }

  void expect_matches() const { expect_matches(tolerance()); }
  Tolerance tolerance() const { return phase_ == Phase::kDecode ? kDecodeTolerance : kPrefillTolerance; }
  int64_t page_bytes() const { return layer.page.bytes(sizeof(bf16)) + 256; }

  reference::Mixer layer;
  int first_page = 0;

 private:
  static constexpr int kSlotPages = 2;
  static constexpr int kStateIndex = 1;
  static constexpr std::byte kPoison{0xFF};

  static int position_of(int slot) { return slot == kNoState ? 0 : 20 + 7 * slot; }

  size_t window_offset(int position) const {
    return layer.page.window_offset() + window_row(position) * layer.convolved * sizeof(bf16);
  }

  int out_stride() const { return layer.channels + 8; }
  int page_at(int list_index) const { return slots_ * kSlotPages - 1 - list_index; }
  size_t page_offset(int list) const { return page_at(list + kStateIndex) * page_bytes(); }

  std::vector<std::byte> random_page(int slot) const {
    std::vector<std::byte> page(page_bytes(), kPoison);
    const auto matrices = random_vector<float>(layer.heads * kStateValues, 1000 + slot, 0.2F);
    std::ranges::copy(std::as_bytes(std::span(matrices)), page.begin());
    for (int head = 0; head < layer.heads; ++head) {
      layer.page.slot(page.data()).rings[head] =
          reference::random_ring(position_of(slot), slot * 4 % (kRingTokens + 1), slot * 100 + head);
    }
    for (int back = 1; back < kFilterTaps; ++back) {
      const auto inputs = random_vector<bf16>(layer.convolved, 2000 + slot * kFilterTaps + back, 1.5F);
      std::ranges::copy(std::as_bytes(std::span(inputs)), &page[window_offset(position_of(slot) - back)]);
    }
    return page;
  }

  State read_state(const std::byte* page, int position) const {
    const auto* checkpoint = reinterpret_cast<const float*>(page);
    const auto* rings = reinterpret_cast<const Ring*>(page + layer.page.rings_offset());
    State state{{checkpoint, checkpoint + layer.heads * kStateValues}};
    for (int head = 0; head < layer.heads; ++head) {
      EXPECT_TRUE(reference::replay({&state.matrices[head * kStateValues], kStateValues}, rings[head], position));
    }
    for (int back = kFilterTaps - 1; back > 0; --back) {
      std::copy_n(reinterpret_cast<const bf16*>(page + window_offset(position - back)), layer.convolved,
                  std::back_inserter(state.window));
    }
    return state;
  }

  std::vector<std::byte> initial_pages() const {
    std::vector<std::byte> pages(slots_ * kSlotPages * page_bytes(), kPoison);
    for (const int slot : filled_slots_) std::ranges::copy(random_page(slot), &pages[page_offset(slot * kSlotPages)]);
    return pages;
  }

  Phase phase_;
  int tokens_ = 0;
  int slots_ = 0;
  int max_row_tokens_ = 1;
  std::vector<DeviceRow> rows_;
  std::vector<DeviceSnapshot> snapshots_;
  std::set<int> filled_slots_;
  std::vector<bf16> projected_;
};

class DeltaRuleTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "No GPU";
  }
};

class DeltaRulePhaseTest : public DeltaRuleTest, public testing::WithParamInterface<Phase> {
 protected:
  // In place, without a state, and twice from one slot to another. Slot 5 is idle.
  static Scenario mixed_rows(const reference::MixerShape& shape, int prefill_tokens = 50) {
    const int tokens = GetParam() == Phase::kDecode ? 3 : prefill_tokens;
    return {GetParam(), shape, {{tokens, 3, 3}, {tokens, kNoState, 0}, {tokens, 1, 6}, {tokens, 1, 2}}};
  }
};

INSTANTIATE_TEST_SUITE_P(, DeltaRulePhaseTest, testing::Values(Phase::kDecode, Phase::kPrefill),
                         [](const auto& info) { return info.param == Phase::kDecode ? "Decode" : "Prefill"; });

TEST_P(DeltaRulePhaseTest, MatchesTheReference) {
  for (const int heads : {1, 3, 32}) mixed_rows({heads}, 35).expect_matches();
}

TEST_P(DeltaRulePhaseTest, TakesSharedKeysWithEitherGate) {
  for (const int key_heads : {2, 6}) {
    mixed_rows({.heads = 3 * key_heads, .key_heads = key_heads, .low_rank = false}, 20).expect_matches();
    mixed_rows({.heads = 2 * key_heads, .key_heads = key_heads, .lower_bound = -5}, 20).expect_matches();
  }
}

TEST_P(DeltaRulePhaseTest, OneRowOfManyHeadsMatchesTheReference) {
  Scenario(GetParam(), {32}, {{GetParam() == Phase::kDecode ? 1 : 1300, 2, 2}}).expect_matches();
}

TEST_P(DeltaRulePhaseTest, DecaysFromNothingToAThousandPerToken) {
  Scenario scenario = mixed_rows({2});
  scenario.layer.decay_log_rate = {std::log(200.0F), std::log(0.05F)};
  const auto fast = random_vector<float>(kHeadSize, 7, 13, -7);
  const auto beyond_exp = random_vector<float>(kHeadSize, 8, 150);
  std::ranges::copy(beyond_exp, std::ranges::copy(fast, scenario.layer.decay_bias.begin()).out);
  scenario.expect_matches();
}

TEST_P(DeltaRulePhaseTest, DecayVariesWildlyBetweenTokens) {
  Scenario scenario = mixed_rows({2});
  scenario.layer.decay_up = random_vector<bf16>(scenario.layer.decay_up.size(), 9, 1.5F);
  scenario.layer.decay_bias.assign(scenario.layer.channels, -14);
  scenario.layer.decay_log_rate.assign(2, std::log(100.0F));
  scenario.expect_matches();
}

TEST_P(DeltaRulePhaseTest, TinyKeysMeetTheEpsilonOfTheirNorm) {
  Scenario scenario = mixed_rows({2});
  for (int i = 0; i < 2 * scenario.layer.channels * kFilterTaps; ++i) scenario.layer.filters[i] *= 2e-4F;
  scenario.expect_matches();
}

TEST_P(DeltaRulePhaseTest, PagesLieBeyondFourGibibytes) {
  Scenario scenario = mixed_rows({2});
  scenario.first_page = (int64_t{1} << 32) / scenario.page_bytes() + 1;
  scenario.expect_matches();
}

TEST_P(DeltaRulePhaseTest, NeitherTheWorkspaceNorANeighbourMatters) {
  Scenario scenario = mixed_rows({2});
  const Scenario::Result first = scenario.run(0);
  for (const int byte : {0x7F, 0xFF}) {
    const Scenario::Result again = scenario.run(byte);
    EXPECT_TRUE(again.pages == first.pages);
    EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(again.out)), std::as_bytes(std::span(first.out))));
  }
  for (const int row : {0, 2}) std::ranges::fill(scenario.inputs(row), bf16(NAN));
  const Scenario::Result poisoned = scenario.run();
  for (const int row : {1, 3}) scenario.expect_row_matches(poisoned, row, scenario.tolerance());
}

class DeltaRuleRowTokensTest : public DeltaRuleTest, public testing::WithParamInterface<int> {
 protected:
  // Of every length up to the most, with dead rows between them. Some start from zero, and some change slots.
  static std::vector<RowPlan> rows(int count) {
    std::vector<RowPlan> plans(count);
    for (int row = 0; row < count; ++row) {
      plans[row] = {row % 7 == 2 ? 0 : GetParam() - row % GetParam(), row % 5 == 1 ? kNoState : row,
                    row % 6 == 3 ? count + row / 6 : row};
    }
    return plans;
  }
};

INSTANTIATE_TEST_SUITE_P(, DeltaRuleRowTokensTest, testing::Values(1, 2, 4, 5, kRingTokens));

TEST_P(DeltaRuleRowTokensTest, DecodesWithAClusterForEachHead) {
  Scenario(Phase::kDecode, {1}, rows(30)).expect_matches();
  Scenario(Phase::kDecode, {.heads = 2, .key_heads = 1, .low_rank = false}, rows(16)).expect_matches();
}

TEST_P(DeltaRuleRowTokensTest, DecodesWhileABlockServesManyRows) {
  Scenario(Phase::kDecode, {12}, rows(37)).expect_matches();
  Scenario(Phase::kDecode, {.heads = 12, .key_heads = 4, .low_rank = false}, rows(25)).expect_matches();
}

// Steps of random lengths keep any number of their tokens, through many folds of the ring and wraps of the window. The
// rejected ones are NaN.
TEST_F(DeltaRuleTest, DecodeRollsBackTheStateAndTheWindow) {
  for (const int heads : {2, 34}) {  // A cluster for each head, and too many for that.
    const reference::Mixer layer({heads});
    const DeviceDeltaRule weights(layer);
    const DeviceArray<std::byte> page(layer.page.bytes(sizeof(bf16)));
    const DeviceArray<Page> pages(std::vector{Page{0}});
    const DeviceArray<bf16> out(kRingTokens * layer.channels);
    const auto decode = [&](const std::vector<bf16>& tokens, DeviceRow row) {
      const DeviceArray<bf16> projected(tokens);
      const DeviceArray<DeviceRow> rows(std::vector{row});
      DeltaRuleArgs args = weights.args();
      args.arena.base = page.data();
      args.projected = {projected.data(), layer.projected_stride()};
      args.out = {out.data(), layer.channels};
      check(cudaDeviceSynchronize());
      delta_rule_decode(args, {rows.data(), pages.data(), 1, nullptr, row.token_count, row.token_count}, nullptr);
    };

    State state = layer.zero_state();
    for (int step = 0, position = 0; step < 60; ++step) {
      const int offered = 1 + static_cast<int>(random_bits(1, step) % kRingTokens);
      const int kept = static_cast<int>(random_bits(2, step) % (offered + 1));
      auto tokens = random_vector<bf16>(kept * layer.projected_stride(), 100 + step, 1.5F);
      tokens.resize(offered * layer.projected_stride(), bf16(NAN));
      decode(tokens, {.token_count = offered, .position = position, .read_state = step == 0 ? kNoState : 0});
      if (kept == 0) continue;
      std::vector<double> expected;
      for (int t = 0; t < kept; ++t) layer.advance(state, &tokens[t * layer.projected_stride()], expected);
      EXPECT_LT(relative_error(out.download(0, expected.size()), expected), kDecodeTolerance.output)
          << "at " << position;
      position += kept;
    }
  }
}

TEST_F(DeltaRuleTest, DecodeOfOnlyDeadRowsWritesNothing) {
  for (const int rows : {2, 100}) Scenario(Phase::kDecode, {2}, std::vector<RowPlan>(rows, {0, 0, 0})).expect_matches();
}

TEST_F(DeltaRuleTest, PrefillTakesRowsOfEveryLength) {
  std::vector<RowPlan> plans;
  for (int tokens = 1; tokens <= 34; ++tokens) {
    plans.push_back({tokens, 2 * tokens, 2 * tokens});
    plans.push_back({tokens, kNoState, 2 * tokens + 1});
  }
  Scenario(Phase::kPrefill, {2}, plans).expect_matches();
}

// Among the row's first tokens, where the window comes from the slot; at, after and within a chunk; and at the row's
// end. The first row's last inputs take the window's rows of those before it.
TEST_F(DeltaRuleTest, PrefillWritesSnapshots) {
  const std::vector<RowPlan> plans{{10, 1, 1, {{1, 8}, {2, 9}, {9, 10}}},
                                   {40, 2, 2},
                                   {70, 3, 4, {{16, 11}, {17, 12}, {45, 13}, {70, 14}}},
                                   {1, kNoState, 5, {{1, 15}}},
                                   {33, kNoState, 6, {{2, 16}, {32, 17}}}};
  Scenario(Phase::kPrefill, {3}, plans).expect_matches();
  Scenario(Phase::kPrefill, {.heads = 6, .key_heads = 2, .low_rank = false}, plans).expect_matches();
}

// The outputs of a lone row are finished while its recurrence still runs.
TEST_F(DeltaRuleTest, PrefillWritesSnapshotsOfALoneRow) {
  Scenario(Phase::kPrefill, {2}, {{3000, 1, 1, {{2, 2}, {1001, 3}, {2999, 4}}}}).expect_matches();
}

TEST_F(DeltaRuleTest, PrefillTakesMoreSnapshotsThanItsWorkspaceHolds) {
  std::vector<RowPlan> plans;
  for (int row = 0; row < 50; ++row) {
    const int slot = 4 * row;
    plans.push_back({5 + row % 3, slot, slot, {{1, slot + 1}, {3, slot + 2}, {4, slot + 3}}});
  }
  Scenario(Phase::kPrefill, {1}, plans).expect_matches();
}

// Decays and corrections are small, so that what a token wrote still matters thousands of tokens later.
TEST_F(DeltaRuleTest, PrefillRemembersThroughALongRow) {
  Scenario scenario(Phase::kPrefill, {1}, {{9000, 0, 0}});
  scenario.layer.decay_bias.assign(scenario.layer.channels, -16);
  scenario.layer.decay_log_rate = {std::log(200.0F)};
  const std::span inputs = scenario.inputs(0);
  for (size_t i = scenario.layer.beta_column(); i < inputs.size(); i += scenario.layer.projected_stride()) {
    inputs[i] = -4.0F;
  }
  scenario.expect_matches();
}

// Each token then undoes the one before it, so that a chunk's 16 corrections, each rounded, nearly cancel: sqrt(16)
// times the usual error.
TEST_F(DeltaRuleTest, PrefillSolvesForRepeatedKeysWithBetaNearOne) {
  for (const float noise : {0.0F, 0.05F, 0.3F}) {
    Scenario scenario(Phase::kPrefill, {1}, {{500, kNoState, 0}});
    scenario.layer.decay_bias.assign(scenario.layer.channels, -14);
    const auto key = random_vector<float>(scenario.layer.channels, 10, 1.5F);
    const std::span inputs = scenario.inputs(0);
    for (size_t token = 0; token < inputs.size(); token += scenario.layer.projected_stride()) {
      bf16* keys = &inputs[token + scenario.layer.channels];
      for (size_t i = 0; i < key.size(); ++i) keys[i] = key[i] + noise * static_cast<float>(keys[i]);
      inputs[token + scenario.layer.beta_column()] = 8.0F;
    }
    scenario.expect_matches({4 * kPrefillTolerance.output, 4 * kPrefillTolerance.state});
  }
}

TEST(DeltaRuleWorkspaceTest, IsSmallBesideTheWeights) {
  EXPECT_LT(delta_rule_workspace_bytes(32, {.rows = 256, .tokens = 8192}), size_t{512} << 20);
}

}  // namespace
}  // namespace headrace::cuda
