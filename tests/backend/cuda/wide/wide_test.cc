// A step's tokens repeat a few patterns, so a few reference results check every row of every tile. The last live token
// has an infinity and a NaN, and dead tokens, the gaps between rows and the workspace are NaN.
#include "backend/cuda/wide/wide.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <set>

#include "backend/cuda/wide/random_weights.h"
#include "backend/cuda/wide/reference.h"

namespace headrace::cuda::wide {
namespace {

using reference::kMlpTolerance;
using reference::kProductTolerance;
using reference::Vector;
using Patterns = std::vector<Vector>;

constexpr int kPatterns = 23;
constexpr int kGap = 8;  // Values between rows.

// Limits so low that they bend most values.
constexpr GateActivation kSitu{.beta = 0.75F, .linear_beta = 1.5F};

struct StepSize {
  int live;
  int padded;
};

// Between them and the tests' shapes, they take every size of tile, partial tiles and a second band.
constexpr std::array<StepSize, 9> kStepSizes{
    {{0, 0}, {0, 32}, {1, 1}, {17, 32}, {64, 64}, {65, 200}, {256, 256}, {700, 700}, {2200, 2200}}};
constexpr int kMostTokens = kStepSizes.back().padded;

bool is_spoiled(StepSize size, int token) { return size.live > kPatterns && token == size.live - 1; }

// Blocks differ in size, so that a wrong scale shows, and one is all zero. The values are exact in BF16.
Vector random_pattern(int width, int seed) {
  Vector values = random_vector<float>(width, seed);
  for (int i = 0; i < width; ++i) {
    const float size = seed == 1 && i / kScaleBlock == 1 ? 0 : 0.25F + random_unit(seed, i / kScaleBlock);
    values[i] = bf16(values[i] * size);
  }
  return values;
}

Patterns random_patterns(int width) {
  Patterns patterns;
  for (int seed = 0; seed < kPatterns; ++seed) patterns.push_back(random_pattern(width, seed));
  return patterns;
}

Patterns transformed(Patterns patterns, const std::function<Vector(const Vector&)>& function) {
  for (Vector& pattern : patterns) pattern = function(pattern);
  return patterns;
}

template <typename T>
class TokenRows {
 public:
  TokenRows(StepSize size, size_t width)
      : size_(size), width_(width), stride_(width + kGap), values_((size.padded + 1) * stride_) {}

  TokenRows(StepSize size, const Patterns& patterns) : TokenRows(size, patterns[0].size()) {
    std::vector<T> values(size.live * stride_, T(NAN));
    for (int token = 0; token < size.live; ++token) {
      T* const row = &values[token * stride_];
      if (token < kPatterns) {
        std::ranges::copy(patterns[token], row);
      } else {
        std::copy_n(row - kPatterns * stride_, width_, row);
      }
      if (is_spoiled(size, token)) std::ranges::copy(std::array{T(INFINITY), T(NAN)}, row);
    }
    values_.upload(values);
  }

  PerToken<T> view() const { return {values_.data(), static_cast<int64_t>(stride_)}; }

  // Each row, less `before`, is near its pattern's result, and has the same bits as its pattern's other rows.
  void expect(const Patterns& results, double tolerance, const Patterns& before = {}) const {
    const std::vector<T> values = values_.download();
    for (int token = 0; token < size_.live && !is_spoiled(size_, token); ++token) {
      const T* const row = &values[token * stride_];
      ASSERT_TRUE(std::isnan(static_cast<float>(row[width_]))) << "written past token " << token;
      if (token >= kPatterns) {
        ASSERT_EQ(std::memcmp(row, row - kPatterns * stride_, width_ * sizeof(T)), 0) << "token " << token;
        continue;
      }
      Vector change(row, row + width_);
      Vector result = results[token];
      result.resize(width_);
      if (!before.empty()) std::ranges::transform(change, before[token], change.begin(), std::minus{});
      ASSERT_LT(relative_error(change, result), tolerance) << "token " << token;
    }
    ASSERT_TRUE(std::isnan(static_cast<float>(values[size_.padded * stride_]))) << "written past the last token";
  }

 private:
  StepSize size_;
  size_t width_;
  size_t stride_;
  DeviceArray<T> values_;
};

class WideTest : public testing::TestWithParam<WeightFormat> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "No GPU";
  }

  // The 4-bit formats have only whole blocks of columns.
  static int fit(int cols) { return is_4bit(GetParam()) ? round_up(cols, kScaleBlock) : cols; }

  static void for_each_step(size_t workspace_bytes, const std::function<void(StepSize, const Context&)>& run) {
    DeviceArray<std::byte> workspace(workspace_bytes);
    for (const StepSize size : kStepSizes) {
      SCOPED_TRACE(testing::Message() << size.live << " live tokens of " << size.padded);
      const DeviceArray<int> live(std::vector{size.live});
      workspace.fill_bytes(0xFF);
      run(size, {.tokens = {live.data(), size.padded}, .workspace = workspace.data()});
    }
  }

  template <typename Output>
  void check_project(int rows, int hidden) {
    SCOPED_TRACE(testing::Message() << rows << " x " << hidden);
    const Matrix matrix = weights_.matrix(GetParam(), rows, hidden);
    const Norm norm = weights_.norm(hidden);
    const Patterns inputs = random_patterns(hidden);
    const Patterns results =
        transformed(inputs, [&](const Vector& x) { return reference::product(matrix, reference::normalize(norm, x)); });
    for_each_step(workspace_bytes(matrix, kMostTokens), [&](StepSize size, const Context& context) {
      const TokenRows<float> residual(size, inputs);
      const TokenRows<Output> out(size, matrix.rows);
      project(matrix, {residual.view(), hidden, norm}, out.view(), context);
      out.expect(results, kProductTolerance);
    });
  }

  void check_experts(const ExpertsShape& shape, bool renormalize = true) {
    ExpertWeights experts = weights_.experts(GetParam(), shape);
    experts.renormalize &= renormalize;
    const Norm norm = weights_.norm(shape.hidden);

    constexpr float kClearMargin = 5e-4F;  // A closer race could go either way.
    Patterns inputs;
    Patterns results;
    std::vector<reference::Routing> routings;
    for (int seed = 0; inputs.size() < kPatterns; ++seed) {
      const Vector input = random_pattern(shape.hidden, seed);
      const Vector normalized = reference::normalize(norm, input);
      const reference::Routing routing = reference::route(experts, normalized);
      if (routing.margin < kClearMargin) continue;
      inputs.push_back(input);
      results.push_back(reference::experts(experts, normalized));
      routings.push_back(routing);
    }

    for_each_step(workspace_bytes(experts, kMostTokens), [&](StepSize size, const Context& context) {
      constexpr int kEarlierCount = 1000;
      const DeviceArray<int> distinct(std::vector{kEarlierCount});
      const TokenRows<float> residual(size, inputs);
      add_experts(experts, {residual.view(), shape.hidden, norm}, norm, distinct.data(), context);
      // A latent puts one more product, with its rounded input, on each side of the experts.
      residual.expect(results, kMlpTolerance * (experts.latent ? 2 : 1), inputs);

      std::set<int> picked;
      for (int token = 0; token < std::min(size.live, kPatterns); ++token) {
        picked.insert(routings[token].experts.begin(), routings[token].experts.end());
      }
      std::erase_if(picked, [&](int expert) { return expert % shape.held_every != 0; });
      const int others = distinct.download()[0] - kEarlierCount - static_cast<int>(picked.size());
      EXPECT_GE(others, 0);
      EXPECT_LE(others, is_spoiled(size, size.live - 1) ? shape.active : 0);
    });
  }

  RandomWeights weights_;
};

TEST_P(WideTest, ProjectsToBf16) {
  check_project<bf16>(6784, 2304);
  check_project<bf16>(960, fit(576));
  check_project<bf16>(128, fit(64));
}

TEST_P(WideTest, ProjectsToFloat) {
  check_project<float>(4200, fit(576));
  check_project<float>(256, fit(8256));
}

TEST_P(WideTest, AddsAProjection) {
  for (const auto& shape : {std::pair{2304, 4096}, {576, 576}}) {
    const int hidden = shape.first;
    const Matrix matrix = weights_.matrix(GetParam(), hidden, fit(shape.second));
    const Patterns inputs = random_patterns(matrix.cols);
    const Patterns before = random_patterns(hidden);
    const Patterns results = transformed(inputs, [&](const Vector& x) { return reference::product(matrix, x); });
    for_each_step(workspace_bytes(matrix, kMostTokens), [&](StepSize size, const Context& context) {
      const TokenRows<bf16> in(size, inputs);
      const TokenRows<float> residual(size, before);
      add_projection(matrix, in.view(), {residual.view(), hidden}, context);
      residual.expect(results, kProductTolerance, before);
    });
  }
}

TEST_P(WideTest, AddsAnMlp) {
  for (const auto& shape : {std::pair{2304, 9216}, {576, 1536}, {576, 192}}) {
    const int hidden = fit(shape.first);
    Mlp mlp = weights_.mlp(GetParam(), hidden, fit(shape.second));
    if (shape.second == 1536) mlp.activation = kSitu;
    const Norm norm = weights_.norm(hidden);
    const Patterns inputs = random_patterns(hidden);
    const Patterns results =
        transformed(inputs, [&](const Vector& x) { return reference::mlp(mlp, reference::normalize(norm, x)); });
    for_each_step(workspace_bytes(mlp, kMostTokens), [&](StepSize size, const Context& context) {
      const TokenRows<float> residual(size, inputs);
      add_mlp(mlp, {residual.view(), hidden, norm}, context);
      residual.expect(results, kMlpTolerance, inputs);
    });
  }
}

TEST_P(WideTest, AddsKimiLinearsExperts) {
  check_experts({.hidden = 2304, .width = 1024, .routed = 256, .active = 8, .has_shared = true});
}

TEST_P(WideTest, AddsQwensExperts) {
  check_experts({.hidden = 2048, .width = 512, .routed = 256, .active = 8, .has_shared = true, .like_qwen = true});
}

TEST_P(WideTest, AddsFewExpertsWithPartialBlocks) {
  check_experts({.hidden = fit(576), .width = fit(192), .routed = 8, .active = 2}, /*renormalize=*/false);
}

// Each fills several tiles, so blocks work in pairs.
TEST_P(WideTest, AddsBusyExperts) {
  check_experts({.hidden = 1536, .width = 768, .routed = 16, .active = 3, .has_shared = true});
}

TEST_P(WideTest, AddsTheMostExperts) {
  check_experts(
      {.hidden = 256, .width = fit(64), .routed = kMaxExperts, .active = kMaxActiveExperts, .has_shared = true});
}

TEST_P(WideTest, AddsAShareOfExpertsInGroups) {
  check_experts({.hidden = 512,
                 .width = 256,
                 .routed = 256,
                 .active = 8,
                 .has_shared = true,
                 .groups = 8,
                 .active_groups = 4,
                 .held_every = 3});
  check_experts({.hidden = 512,
                 .width = 256,
                 .routed = 300,
                 .active = 6,
                 .groups = 6,
                 .active_groups = 2,
                 .held_every = 2,
                 .shared_width = 192});
}

TEST_P(WideTest, AddsLlamasExperts) {
  check_experts({.hidden = 640, .width = 384, .routed = 16, .active = 1, .has_shared = true, .like_llama = true});
  check_experts({.hidden = 640,
                 .width = 384,
                 .routed = 16,
                 .active = 1,
                 .like_llama = true,
                 .held_every = 2,
                 .shared_width = 384});
}

TEST_P(WideTest, AddsLatentExperts) {
  check_experts({.hidden = 768,
                 .width = 256,
                 .routed = 896,
                 .active = 16,
                 .held_every = 2,
                 .shared_width = 512,
                 .latent = fit(320),
                 .activation = kSitu});
}

TEST_P(WideTest, GatesASeparateSharedExpert) {
  check_experts({.hidden = 512,
                 .width = 128,
                 .routed = 32,
                 .active = 4,
                 .like_qwen = true,
                 .shared_width = 256,
                 .shared_format = GetParam()});
}

TEST_P(WideTest, ReadsASourceInPlaceOfTheResidual) {
  constexpr int kHidden = 512;
  const Mlp mlp = weights_.mlp(GetParam(), kHidden, 256);
  const Norm norm = weights_.norm(kHidden);
  const Patterns inputs = random_patterns(kHidden);
  const Patterns before(inputs.rbegin(), inputs.rend());
  const Patterns results =
      transformed(inputs, [&](const Vector& x) { return reference::mlp(mlp, reference::normalize(norm, x)); });
  for_each_step(workspace_bytes(mlp, kMostTokens), [&](StepSize size, const Context& context) {
    const TokenRows<float> source(size, inputs);
    const TokenRows<float> residual(size, before);
    add_mlp(mlp, {.residual = residual.view(), .hidden = kHidden, .norm = norm, .source = source.view()}, context);
    residual.expect(results, kMlpTolerance, before);
  });
}

// Calls overlap and share a workspace, an expert's tokens come in another order each time, and project() finds its
// input in the workspace.
TEST_P(WideTest, GivesTheSameBitsInAGraphAsCallByCall) {
  constexpr int kHidden = 1024;
  constexpr int kLayers = 4;
  const ExpertWeights experts = weights_.experts(GetParam(), {kHidden, 256, 64, 8, true});
  const Mlp mlp = weights_.mlp(GetParam(), kHidden, 512);
  const Matrix up = weights_.matrix(GetParam(), 2048, kHidden);
  const Matrix down = weights_.matrix(GetParam(), kHidden, up.rows);
  const Norm norm = weights_.norm(kHidden);
  const Norm next = weights_.norm(kHidden);
  const DeviceArray<int> distinct(1);

  for (const int tokens : {40, 3000}) {
    const Vector start = random_vector<float>(size_t{kHidden} * tokens, tokens);
    DeviceArray<float> residual(start);
    const DeviceArray<bf16> projected(static_cast<size_t>(up.rows) * tokens);
    DeviceArray<std::byte> workspace(workspace_bytes(experts, tokens));
    const Stream stream{{residual.data(), kHidden}, kHidden, norm};
    const PerToken<bf16> between{projected.data(), up.rows};
    const auto run_layer = [&](cudaStream_t queue, bool call_by_call) {
      const Context context{{.padded = tokens}, workspace.data(), queue};
      const auto separate = [&] {
        if (call_by_call) workspace.fill_bytes(0);
      };
      Stream after = add_experts(experts, stream, next, distinct.data(), context);
      if (call_by_call) after.normalized.reset();
      separate();
      project(up, after, between, context);
      separate();
      add_projection(down, between, stream, context);
      separate();
      add_mlp(mlp, stream, context);
      separate();
    };

    for (int i = 0; i < 2 * kLayers; ++i) run_layer(nullptr, true);
    const Vector call_by_call = residual.download();
    residual.upload(start);
    time_in_graph(kLayers, [&](cudaStream_t queue, int /*layer*/) { run_layer(queue, false); });  // Runs twice.
    EXPECT_TRUE(residual.download() == call_by_call) << tokens << " tokens";
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, WideTest, testing::ValuesIn(kFormats),
                         [](const auto& test) { return name_of(test.param); });

TEST_F(WideTest, MultipliesWithoutAWorkspaceOrALiveCount) {
  const Matrix matrix = weights_.matrix(WeightFormat::kBFloat16, 4096, 512);
  const Patterns inputs = random_patterns(matrix.cols);
  const Patterns results = transformed(inputs, [&](const Vector& x) { return reference::product(matrix, x); });
  for_each_step(1, [&](StepSize size, const Context& /*context*/) {
    const TokenRows<bf16> in(size, inputs);
    const TokenRows<bf16> out(size, matrix.rows);
    multiply(matrix, in.view(), out.view(), {.tokens = {.padded = size.live}});
    out.expect(results, kProductTolerance);
  });
}

}  // namespace
}  // namespace headrace::cuda::wide
