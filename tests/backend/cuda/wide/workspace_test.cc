// The expert layer's result does not depend on what its workspace held, nor on the rows that no expert has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cuda/wide/random_weights.h"
#include "backend/cuda/wide/reference.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {
namespace {

using reference::Vector;

constexpr int kHidden = 512;
constexpr int kManyTokens = 8192;

// As fp32 and as BF16, these bytes are zero, NaN and about +-1e38. As E4M3, the last two are +-448.
constexpr std::array kFillings{0x00, 0xFF, 0x7E, 0xFE};

template <typename T>
void overwrite(const void* array, int64_t first, int64_t count, T value) {
  const std::vector<T> values(count, value);
  check(cudaMemcpy(static_cast<T*>(const_cast<void*>(array)) + first, values.data(), count * sizeof(T),
                   cudaMemcpyHostToDevice));
}

// To the nearest that the format has. A BF16 matrix has no scales.
void set_scales(const Matrix& matrix, int group, float scale) {
  const int64_t bytes = scale_bytes(matrix.format, matrix.rows, matrix.cols);
  if (is_fp8(matrix.format)) {
    overwrite(matrix.scales, group * bytes / 4, bytes / 4, scale);
  } else if (matrix.format == WeightFormat::kInt4) {
    overwrite(matrix.group_scales, group * bytes / 2, bytes / 2, bf16(scale));
  } else if (matrix.format == WeightFormat::kMxfp4) {
    overwrite(matrix.group_scales, group * bytes, bytes,
              static_cast<uint8_t>(scale == 0 ? 0 : 127 + std::ilogb(scale)));
  }
}

// Groups 0 to 3.
void set_extreme_scales(const Mlp& mlps) {
  set_scales(mlps.gate_up, 0, 0);
  set_scales(mlps.down, 1, 0);
  set_scales(mlps.gate_up, 2, 1e-30F);
  set_scales(mlps.down, 3, 1e-30F);
}

template <typename T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

template <typename T>
bool all_finite(const std::vector<T>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

class WorkspaceTest : public testing::TestWithParam<WeightFormat> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "No GPU";
  }

  void check_token_major(const ExpertsShape& shape) {
    const ExpertWeights experts = weights_.experts(GetParam(), shape);
    set_extreme_scales(experts.mlps);
    const Norm norm = weights_.norm(kHidden);
    const DeviceArray<int> distinct(1);
    DeviceArray<std::byte> workspace(workspace_bytes(experts, kManyTokens));
    const auto add_to = [&](float* residual, TokenCount tokens) {
      add_experts(experts, {{residual, kHidden}, kHidden, norm}, norm, distinct.data(), {tokens, workspace.data()});
    };

    for (const int tokens : {1, 9, 300}) {  // The first two leave most experts empty.
      SCOPED_TRACE(testing::Message() << tokens << " tokens");
      const size_t live_values = size_t{kHidden} * tokens;
      const DeviceArray<int> live(std::vector{tokens});
      const auto run = [&] {
        DeviceArray<float> residual(2 * live_values);
        residual.upload(random_vector<float>(live_values, tokens));
        add_to(residual.data(), {live.data(), 2 * tokens});
        return residual.download(0, live_values);
      };

      add_to(weights_.floats(int64_t{kManyTokens} * kHidden, 1e4F), {.padded = kManyTokens});
      const Vector after_many = run();
      EXPECT_TRUE(all_finite(after_many));
      for (const int filling : kFillings) {
        workspace.fill_bytes(filling);
        EXPECT_TRUE(same_bits(run(), after_many)) << "filled with " << filling;
      }
    }
  }

  RandomWeights weights_;
};

TEST_P(WorkspaceTest, DoesNotReachAShareOfExperts) {
  check_token_major({.hidden = kHidden, .width = 256, .routed = 64, .active = 4, .has_shared = true, .held_every = 4});
}

TEST_P(WorkspaceTest, DoesNotReachLlamasExperts) {
  check_token_major({.hidden = kHidden,
                     .width = 256,
                     .routed = 32,
                     .active = 1,
                     .like_llama = true,
                     .held_every = 2,
                     .shared_width = 256});
}

TEST_P(WorkspaceTest, DoesNotReachLatentExperts) {
  check_token_major({.hidden = kHidden,
                     .width = 128,
                     .routed = 64,
                     .active = 4,
                     .held_every = 8,
                     .shared_width = 256,
                     .latent = 256,
                     .activation = {4, 25}});
}

// Each group's rows repeat one input, and the rows that it does not have hold a filling.
class Batches {
 public:
  static constexpr int kCapacity = 400;

  Batches(const std::vector<int>& counts, int filling)
      : counts_(counts), device_counts_(counts), in_(counts.size() * kCapacity * kHidden), out_(in_.size()) {
    in_.fill_bytes(filling);
    for (size_t group = 0; group < counts.size(); ++group) {
      const std::vector<bf16> input = input_of(group);
      std::vector<bf16> rows;
      for (int i = 0; i < counts[group]; ++i) rows.append_range(input);
      in_.upload(rows, group * kCapacity * kHidden);
    }
  }

  static std::vector<bf16> input_of(size_t group) { return random_vector<bf16>(kHidden, group, 2); }

  ExpertBatches view() const { return {{in_.data(), kHidden}, device_counts_.data(), kCapacity}; }

  std::vector<bf16> run(const Mlp& mlps, void* workspace) const {
    run_expert_batches(mlps, view(), {out_.data(), kHidden}, {.workspace = workspace});
    return out_.download();
  }

  // Rows that exist are finite and equal their group's first, and the rest are still NaN.
  void expect_only_own_rows(const std::vector<bf16>& out) const {
    for (size_t row = 0; row < out.size() / kHidden; ++row) {
      const bool exists = static_cast<int>(row % kCapacity) < counts_[row / kCapacity];
      ASSERT_EQ(all_finite(row_of(out, row)), exists) << "row " << row;
      ASSERT_TRUE(!exists || same_bits(row_of(out, row), row_of(out, row - row % kCapacity))) << "row " << row;
    }
  }

  static std::vector<bf16> row_of(const std::vector<bf16>& rows, size_t row) {
    return {rows.data() + row * kHidden, rows.data() + (row + 1) * kHidden};
  }

 private:
  std::vector<int> counts_;
  DeviceArray<int> device_counts_;
  DeviceArray<bf16> in_;
  DeviceArray<bf16> out_;
};

TEST_P(WorkspaceTest, DoesNotReachBatchesForEachExpert) {
  const std::vector<int> counts{3, 3, 3, 3, 0, 1, 33, 0, 65, 97, 129, Batches::kCapacity, 0};
  const Mlp mlps = weights_.mlp(GetParam(), kHidden, 384, static_cast<int>(counts.size()));
  set_extreme_scales(mlps);
  const Batches full(std::vector(counts.size(), Batches::kCapacity), 0);
  DeviceArray<std::byte> workspace(workspace_bytes(mlps, full.view()));
  full.run(mlps, workspace.data());

  const Batches batches(counts, 0);
  const std::vector<bf16> after_full = batches.run(mlps, workspace.data());
  batches.expect_only_own_rows(after_full);
  for (size_t group = 4; group < counts.size(); ++group) {
    if (counts[group] == 0) continue;
    const std::vector<bf16> input = Batches::input_of(group);
    const Vector expected = reference::mlp(mlps, {input.begin(), input.end()}, static_cast<int>(group));
    EXPECT_LT(relative_error(Batches::row_of(after_full, group * Batches::kCapacity), expected),
              reference::kMlpTolerance)
        << "group " << group;
  }
  for (const int filling : kFillings) {
    workspace.fill_bytes(filling);
    EXPECT_TRUE(same_bits(Batches(counts, filling).run(mlps, workspace.data()), after_full))
        << "filled with " << filling;
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, WorkspaceTest, testing::ValuesIn(kFormats),
                         [](const auto& test) { return name_of(test.param); });

}  // namespace
}  // namespace headrace::cuda::wide
