// What only a C++ caller can do, or get wrong. The Python tests cover the rest of the library.
#include "headrace/ops.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

namespace headrace::ops {
namespace {

auto refuses(const std::string& name) {
  return testing::ThrowsMessage<InvalidArgument>(testing::StartsWith(name + ": "));
}

TEST(NewRing, KeepsAWarmStateAtAnyPosition) {
  for (int32_t position : {0, 3, 100}) {
    std::vector<float> pool(size_t{2} * 128 * 128, 7);
    std::vector<std::byte> ring = new_ring(2);
    ASSERT_EQ(std::ssize(ring), ring_bytes(2));
    flush({.initial_state = contiguous(pool.data(), Type::kFloat32, {1, 2, 128, 128}),
           .ring = contiguous(ring.data(), Type::kUInt8, {1, ring_bytes(2)}),
           .positions = contiguous(&position, Type::kInt32, {1})});
    EXPECT_THAT(pool, testing::Each(7.0F)) << position;
  }
}

// One token on a device that no machine has, so that nothing is ever read or written.
class MissingGpu : public testing::Test {
 protected:
  static constexpr int kDevice = 1000;

  Tensor tensor(Type type, std::initializer_list<int64_t> shape) { return contiguous(memory, type, shape, kDevice); }

  alignas(256) char memory[256] = {};
  Tensor vectors = tensor(Type::kBFloat16, {1, 1, 1, 128});
  Tensor scalars = tensor(Type::kBFloat16, {1, 1, 1});
  Tokens tokens{.q = vectors, .k = vectors, .v = vectors, .a = scalars, .b = scalars, .output = vectors};
  States states{.initial_state = tensor(Type::kFloat32, {1, 1, 128, 128})};
};

TEST_F(MissingGpu, IsRefused) {
  EXPECT_THAT([&] { decode(tokens, states); }, refuses("initial_state"));
}

TEST_F(MissingGpu, MalformedTensorsAreRefusedFirst) {
  tokens.k.data = nullptr;
  EXPECT_THAT([&] { decode(tokens, states); }, refuses("k"));
  tokens.v.rank = kMaxRank + 1;
  EXPECT_THAT([&] { decode(tokens, states); }, refuses("v"));
  tokens.q.device = kCpu;
  EXPECT_THAT([&] { decode(tokens, states); }, refuses("q"));
}

TEST_F(MissingGpu, TooManyTokensAreRefusedFirst) {
  tokens.q = tensor(Type::kBFloat16, {4096, 4096, 1, 128});
  EXPECT_THAT([&] { decode(tokens, states); }, refuses("q"));
}

#if HEADRACE_CUDA
TEST_F(MissingGpu, WrongWorkspacesAreRefusedFirst) {
  const int64_t bytes = prefill_workspace_bytes(tokens, states);
  const Tensor misaligned = contiguous(memory + 16, Type::kUInt8, {bytes}, kDevice);
  for (const Tensor& workspace : {Tensor{}, tensor(Type::kUInt8, {bytes - 1}), misaligned}) {
    EXPECT_THAT([&] { prefill(tokens, states, workspace); }, refuses("workspace"));
  }
  EXPECT_THAT([&] { prefill(tokens, states, tensor(Type::kUInt8, {bytes})); }, refuses("initial_state"));
}
#endif

}  // namespace
}  // namespace headrace::ops
