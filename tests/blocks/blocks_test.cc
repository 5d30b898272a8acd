#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "blocks/cache_layout.h"
#include "blocks/inventory.h"

namespace headrace {
namespace {

using testing::ElementsAre;

// Stores the values at an odd address, and reads all but the first.
template <typename Bits>
std::vector<float> read_tail(DType dtype, const std::vector<Bits>& values) {
  std::vector<std::byte> bytes(1 + values.size() * sizeof(Bits));
  std::memcpy(&bytes[1], values.data(), bytes.size() - 1);
  Weight weight;
  weight.rows = 1;
  weight.cols = static_cast<int>(values.size());
  weight.values = StoredValues{dtype, &bytes[1]};
  std::vector<float> floats(values.size() - 1);
  read_floats(weight, 1, std::ssize(floats), floats.data());
  return floats;
}

TEST(ReadFloats, WidensEveryStoredType) {
  EXPECT_THAT(read_tail<float>(DType::kFloat32, {9, 0.1F, -3}), ElementsAre(0.1F, -3));
  EXPECT_THAT(read_tail<uint16_t>(DType::kBFloat16, {9, 0x3F80, 0xC049}), ElementsAre(1, -3.140625F));
  EXPECT_THAT(read_tail<uint16_t>(DType::kFloat16, {9, 0, 0x3C00, 0xC248, 0x7BFF, 0x0001, 0x83FF, 0xFC00, 0x7E00}),
              ElementsAre(0, 1, -3.140625F, 65504, 0x1p-24F, -0x3FFp-24F, -INFINITY, testing::IsNan()));
}

TEST(ReadFloats, GathersInterleavedRunsAndAddsTheOffset) {
  const std::array<float, 8> stored = {0, 1, -1, 2, 3, -1, 4, 5};
  Weight weight;
  weight.rows = 6;
  weight.cols = 1;
  weight.values =
      StoredValues{DType::kFloat32, reinterpret_cast<const std::byte*>(stored.data()), {.run = 2, .stride = 3}, 0, 10};
  std::array<float, 4> floats{};
  read_floats(weight, 1, 4, floats.data());
  EXPECT_THAT(floats, ElementsAre(11, 12, 13, 14));
}

TEST(ReadFloats, RandomValuesDependOnlyOnTheirIndex) {
  const RandomValues random{.seed = 7, .center = 1, .spread = 0.5F};
  Weight weight;
  weight.rows = weight.cols = 1 << 20;
  weight.values = random;
  constexpr int64_t kFar = int64_t{1} << 33;
  std::array<float, 2> floats{};
  read_floats(weight, kFar, 2, floats.data());
  EXPECT_THAT(floats, ElementsAre(random[kFar], random[kFar + 1]));
  EXPECT_NE(floats[0], random[0]);
}

TEST(ResidentBytes, CountsPartialScaleBlocks) {
  Weight weight;
  weight.rows = 576;
  weight.cols = 192;
  weight.format = WeightFormat::kFp8Block;
  EXPECT_EQ(resident_bytes(weight), 576 * 192 + 5 * 2 * 4);
}

Model hybrid(int delta_rules, int attentions, DType dtype) {
  DeltaRule rule;
  rule.heads = rule.key_heads = 32;
  Model model;
  model.dtype = dtype;
  model.max_positions = 1000;
  model.blocks.assign(delta_rules, rule);
  model.blocks.insert(model.blocks.end(), attentions, LatentAttention());
  model.blocks.emplace_back(FeedForward());
  return model;
}

TEST(CacheLayout, KimiLinearsPagesAreAsLargeAsAState) {
  const CacheLayout layout = lay_out_cache(hybrid(20, 7, DType::kBFloat16));
  EXPECT_EQ(layout.page_tokens, 320);
  EXPECT_EQ(layout.page_bytes, 32 * (128 * 128 * 4 + 128 + 8 * 3 * 128 * 4) + 11 * 3 * 4096 * 2);
  EXPECT_EQ(layout.state_pages, 20);
  ASSERT_EQ(layout.kv_offsets.size(), 7);
  EXPECT_EQ(layout.kv_offsets[6], 6 * 320 * 576 * 2);
  EXPECT_EQ(layout.pages_for(321), 22);
}

TEST(CacheLayout, BothKindsOfPageAlwaysFit) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (int attentions = 0; attentions <= 80; ++attentions) {
      const CacheLayout layout = lay_out_cache(hybrid(1, attentions, dtype));
      EXPECT_GT(layout.page_tokens, 0);
      EXPECT_EQ(layout.page_tokens % kPageTokenMultiple, 0);
      EXPECT_EQ(layout.page_bytes % 1024, 0);
      EXPECT_GE(layout.page_bytes, attentions * layout.page_tokens * 576 * size_of(dtype));
      EXPECT_GE(layout.page_bytes, 32 * (128 * 128 * 4 + 128 + 8 * 3 * 128 * 4) + 11 * 3 * 4096 * size_of(dtype));
    }
  }
}

TEST(CacheLayout, AKvPageGrowsPastAStateWhenThatWastesLess) {
  // A state is as large as 300 tokens of eight blocks.
  const CacheLayout layout = lay_out_cache(hybrid(1, 8, DType::kBFloat16));
  EXPECT_EQ(layout.page_tokens, 320);
  EXPECT_EQ(layout.page_bytes, 320 * 8 * 576 * 2);
}

TEST(CacheLayout, ADenseModelHasTheSmallestPages) {
  GroupedAttention attention;
  attention.kv_heads = 3;
  attention.head_size = 64;
  Model model;
  model.blocks = {attention, FeedForward(), attention};
  const CacheLayout layout = lay_out_cache(model);
  EXPECT_EQ(layout.page_tokens, 64);
  EXPECT_EQ(layout.state_pages, 0);
  EXPECT_THAT(layout.kv_offsets, ElementsAre(0, 64 * 384 * 2));
  EXPECT_EQ(layout.page_bytes, 2 * 64 * 384 * 2);
}

}  // namespace
}  // namespace headrace
