// Dead tokens, the stream's state and the workspace start as NaN.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "backend/cuda/narrow/narrow_stream.h"
#include "backend/cuda/wide/random_weights.h"
#include "backend/cuda/wide/reference.h"

namespace headrace::cuda {
namespace {

using narrow::kMaxTokens;
using wide::plain_product;
using wide::reference::Inputs;
using wide::reference::normalize;
using wide::reference::Vector;
using Tokens = std::vector<Vector>;

// Activations are rounded to BF16 up to four times, and each rounding errs by about 2^-9.
constexpr double kTolerance = 5e-3;

template <typename T>
DeviceArray<T> upload_live(const Tokens& tokens, int live) {
  DeviceArray<T> array(kMaxTokens * tokens[0].size());
  for (int token = 0; token < live; ++token) {
    array.upload(std::vector<T>(tokens[token].begin(), tokens[token].end()), token * tokens[0].size());
  }
  return array;
}

Tokens random_tokens(int width, const std::function<bool(const Vector&)>& accept = {}) {
  Tokens tokens;
  for (int seed = 0; tokens.size() < kMaxTokens; ++seed) {
    const std::vector<bf16> values = random_vector<bf16>(width, seed, 0.1F + seed % 5);
    const Vector token(values.begin(), values.end());
    if (!accept || accept(token)) tokens.push_back(token);
  }
  return tokens;
}

class NarrowTest : public testing::TestWithParam<WeightFormat> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "No GPU";
  }

  // The 4-bit formats have no partial scale blocks.
  static int fit(int columns) { return is_4bit(GetParam()) ? round_up(columns, kScaleBlock) : columns; }

  // `add` must add term(token) to each token of the stream, and leave it ready for a projection through the next norm.
  void check_addition(const Tokens& before, Norm norm, size_t workspace_bytes, const std::function<Vector(int)>& term,
                      const std::function<void(NarrowStream&, Norm)>& add) {
    const int hidden = static_cast<int>(before[0].size());
    const Norm next = weights_.norm(hidden);
    const Matrix reader = weights_.matrix(GetParam(), 384, hidden);
    Tokens terms;
    for (int token = 0; token < kMaxTokens; ++token) terms.push_back(term(token));

    for (const auto& [live, padded] : {std::pair{0, 4}, {1, 1}, {3, 8}, {5, 6}, {8, 8}}) {
      SCOPED_TRACE(testing::Message() << live << " live tokens of " << padded << ", hidden " << hidden);
      const NarrowStream::Shape shape{hidden, 1};
      const DeviceArray<int> count(std::vector{live});
      const DeviceArray<std::byte> state(NarrowStream::state_bytes(shape));
      const DeviceArray<std::byte> workspace(workspace_bytes);
      const DeviceArray<float> residual = upload_live<float>(before, live);
      const DeviceArray<bf16> read(kMaxTokens * reader.rows);
      const PerToken<float> values{residual.data(), hidden};
      NarrowStream stream(values, values, shape, norm, {{count.data(), padded}, state.data(), workspace.data()});
      add(stream, next);
      stream.project(reader, {read.data(), reader.rows});

      for (int token = 0; token < live; ++token) {
        Vector after = residual.download(token * hidden, hidden);
        const Vector expected_read = plain_product(reader, 0, normalize(next, after));
        ASSERT_LT(relative_error(read.download(token * reader.rows, reader.rows), expected_read), kTolerance) << token;
        std::ranges::transform(after, before[token], after.begin(), std::minus{});
        terms[token].resize(hidden);
        ASSERT_LT(relative_error(after, terms[token]), kTolerance) << token;
      }
    }
  }

  void check_experts(const wide::ExpertsShape& shape) {
    const ExpertWeights experts = weights_.experts(GetParam(), shape);
    const Norm norm = weights_.norm(shape.hidden);
    const Tokens before = random_tokens(shape.hidden, [&](const Vector& token) {
      const float margin = wide::reference::route(experts, normalize(norm, token), Inputs::kExact).margin;
      return margin > (shape.like_llama ? 2e-2F : 2e-3F);  // A closer race could go either way.
    });
    const DeviceArray<int> distinct(1);
    check_addition(
        before, norm, NarrowStream::workspace_bytes(experts),
        [&](int token) { return wide::reference::experts(experts, normalize(norm, before[token]), Inputs::kExact); },
        [&](NarrowStream& stream, Norm next) { stream.add_experts(experts, distinct.data(), next); });
  }

  wide::RandomWeights weights_;
};

TEST_P(NarrowTest, AddsAProjection) {
  for (const auto& shape : {std::pair{2304, 4096}, {fit(576), fit(576)}, {fit(64), fit(64)}}) {
    const Matrix matrix = weights_.matrix(GetParam(), shape.first, shape.second);
    const Tokens inputs = random_tokens(matrix.cols);
    const DeviceArray<bf16> in = upload_live<bf16>(inputs, kMaxTokens);
    check_addition(
        random_tokens(shape.first), weights_.norm(shape.first), 1,
        [&](int token) { return plain_product(matrix, 0, inputs[token]); },
        [&](NarrowStream& stream, Norm next) { stream.add_projection(matrix, {in.data(), matrix.cols}, next); });
  }
}

TEST_P(NarrowTest, AddsAnMlp) {
  for (const auto& shape : {std::pair{2304, 9216}, {fit(576), fit(192)}}) {
    const Mlp mlp = weights_.mlp(GetParam(), shape.first, shape.second);
    const Norm norm = weights_.norm(shape.first);
    const Tokens before = random_tokens(shape.first);
    check_addition(
        before, norm, NarrowStream::workspace_bytes(mlp),
        [&](int token) { return wide::reference::mlp(mlp, normalize(norm, before[token]), 0, 1, Inputs::kExact); },
        [&](NarrowStream& stream, Norm next) { stream.add_mlp(mlp, next); });
  }
}

TEST_P(NarrowTest, AddsKimiLinearsExperts) {
  check_experts({.hidden = 2304, .width = 1024, .routed = 256, .active = 8, .has_shared = true});
}

TEST_P(NarrowTest, AddsFewExpertsWithPartialBlocks) {
  check_experts({.hidden = fit(576), .width = fit(192), .routed = 8, .active = 2});
}

TEST_P(NarrowTest, AddsTheMostExperts) {
  check_experts(
      {.hidden = 256, .width = fit(64), .routed = kMaxExperts, .active = kMaxActiveExperts, .has_shared = true});
}

TEST_P(NarrowTest, AddsLatentExperts) {
  check_experts({.hidden = 512,
                 .width = 384,
                 .routed = 96,
                 .active = 16,
                 .shared_width = 768,
                 .latent = 256,
                 .activation = {4, 25}});
}

TEST_P(NarrowTest, AddsAnExpertWhoseInputIsScaled) {
  check_experts({.hidden = 512, .width = 256, .routed = 16, .active = 1, .like_llama = true, .shared_width = 256});
}

TEST_P(NarrowTest, AddsOnlyTheHeldExpertsOfTheBestGroups) {
  check_experts({.hidden = 512,
                 .width = 128,
                 .routed = 64,
                 .active = 8,
                 .has_shared = true,
                 .groups = 8,
                 .active_groups = 4,
                 .held_every = 4});
}

// Half the experts are held, so some of these steps make more groups than have blocks.
TEST_P(NarrowTest, AddsMoreHeldExpertsThanAreLikely) {
  for (const int hidden : {256, 384, 4864}) {
    check_experts({.hidden = hidden, .width = 128, .routed = 320, .active = 8, .held_every = 2});
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, NarrowTest, testing::ValuesIn(wide::kFormats),
                         [](const auto& test) { return wide::name_of(test.param); });

}  // namespace
}  // namespace headrace::cuda
