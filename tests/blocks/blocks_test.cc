#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "blocks/cache_layout.h"
#include "blocks/cost.h"
#include "blocks/inventory.h"
#include "blocks/numbers.h"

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

std::vector<float> read_all(const Weight& weight) {
  std::vector<float> values(weight.size());
  read_floats(weight, 0, weight.size(), values.data());
  return values;
}

Weight matrix(int rows, int cols, WeightFormat format, const decltype(Weight::values)& values) {
  return {"matrix", rows, cols, format, values};
}

template <typename Container>
const std::byte* bytes_of(const Container& values) {
  return reinterpret_cast<const std::byte*>(values.data());
}

TEST(ReadFloats, UndoesTranspositionAndPairing) {
  const std::array<float, 10> stored = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  const auto read = [&](int rows, int cols, RowOrder order, int column_stride) {
    return read_all(matrix(rows, cols, WeightFormat::kFloat32,
                           StoredValues{DType::kFloat32, bytes_of(stored), order, column_stride}));
  };
  EXPECT_THAT(read(2, 2, {.first = 3}, 5), ElementsAre(3, 8, 4, 9));
  EXPECT_THAT(read(10, 1, {.head = 5, .pairs = 2}, 0), ElementsAre(0, 1, 3, 2, 4, 5, 6, 8, 7, 9));
  EXPECT_THAT(read(6, 1, {.head = 6, .pairs = 3}, 0), ElementsAre(0, 2, 4, 1, 3, 5));
}

TEST(ReadFloats, DecodesInt4) {
  const std::array<uint32_t, 8> codes = {0x76543210, 0, 0, 0, 0xF9};
  const std::array<uint16_t, 2> scales = {0x3F80, 0x3F00};
  const auto values = read_all(
      matrix(1, 64, WeightFormat::kInt4, PackedValues{WeightFormat::kInt4, bytes_of(codes), bytes_of(scales)}));
  EXPECT_THAT(std::vector(&values[0], &values[8]), ElementsAre(-8, -7, -6, -5, -4, -3, -2, -1));
  EXPECT_THAT(std::vector(&values[32], &values[34]), ElementsAre(0.5F, 3.5F));
}

TEST(ReadFloats, DecodesMxfp4) {
  const std::array<uint8_t, 32> codes = {0xA7};
  const std::array<uint8_t, 2> scales = {126, 255};
  const auto values = read_all(
      matrix(2, 32, WeightFormat::kMxfp4, PackedValues{WeightFormat::kMxfp4, bytes_of(codes), bytes_of(scales)}));
  EXPECT_THAT(std::vector(&values[0], &values[3]), ElementsAre(3, -0.5F, 0));
  EXPECT_TRUE(std::isnan(values[32]));
}

TEST(ReadFloats, WidensFp8WithPartialBlocks) {
  constexpr int kSide = 130;
  const std::vector<uint8_t> ones(size_t{kSide} * kSide, 0x38);
  const std::array<float, 4> scales = {2, 3, 5, 7};
  const auto values = read_all(matrix(kSide, kSide, WeightFormat::kBFloat16,
                                      PackedValues{WeightFormat::kFp8Block, bytes_of(ones), bytes_of(scales)}));
  EXPECT_THAT((std::array{values[127 * kSide + 127], values[128], values[size_t{128} * kSide], values.back()}),
              ElementsAre(2, 3, 5, 7));
}

TEST(Numbers, SmallFormatsRoundTrip) {
  EXPECT_THAT((std::array{from_e4m3(0x7E), from_e4m3(0x81), from_e4m3(0x7F), from_e4m3(0xFF)}),
              ElementsAre(448, -0x1p-9F, testing::IsNan(), testing::IsNan()));
  for (uint8_t code = 0; code < 0x7F; ++code) EXPECT_EQ(to_e4m3_code(from_e4m3(code)), code);
  for (uint8_t code = 0; code < 16; ++code) EXPECT_EQ(to_e2m1_code(from_e2m1(code)), code);
  EXPECT_THAT((std::array{to_e2m1_code(0.25F), to_e2m1_code(0.75F), to_e2m1_code(5), to_e2m1_code(99)}),
              ElementsAre(0, 2, 6, 7));
}

TEST(PackedWeights, RandomCodesAndScalesGiveTheFloatsAndStayNearTheirSource) {
  const RandomValues random{.seed = 3, .center = 0.01F, .spread = 0.1F};
  for (const WeightFormat format : {WeightFormat::kFp8Channel, WeightFormat::kInt4, WeightFormat::kMxfp4}) {
    const Weight weight = matrix(5, 96, format, random);
    std::vector<std::byte> codes(code_bytes(format, weight.size()));
    std::vector<std::byte> scales(scale_bytes(format, weight.rows, weight.cols));
    read_codes(weight, 0, weight.rows, codes.data());
    read_scales(weight, 0, weight.rows, scales.data());
    const std::vector<float> values = read_all(weight);
    EXPECT_EQ(read_all(matrix(5, 96, format, PackedValues{format, codes.data(), scales.data()})), values);
    for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(values[i], random[i], is_fp8(format) ? 0.007 : 0.03);
  }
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

TEST(Drafter, SharedWeightsAreListedOnceAndOnlyItsCachingIsACost) {
  const auto named = [](const char* name, int rows, int cols) {
    return Weight{.name = name, .rows = rows, .cols = cols, .format = WeightFormat::kBFloat16};
  };
  Model model{.embedding = {named("table", 100, 8)}, .logits = {{named("norm", 1, 8)}, named("head", 100, 8)}};
  const double plain_bytes = decode_bytes(model, 1, 10, 0);
  const double plain_flops = prefill_flops(model, 10).bf16;
  const GroupedAttention attention{
      .query = named("query", 32, 16), .key = named("key", 4, 16), .value = named("value", 4, 16)};
  model.drafter = {.features = {.fuse = named("fuse", 8, 24)},
                   .embedding = model.embedding,
                   .body = ChainDrafter{.attention = attention},
                   .logits = model.logits};

  std::vector<std::string> names;
  for (const Weight* weight : weights_of(model)) names.push_back(weight->name);
  EXPECT_THAT(names, ElementsAre("table", "norm", "head", "fuse", "query", "key", "value"));
  constexpr int kCachingValues = 8 * 24 + 2 * 4 * 16;
  EXPECT_EQ(decode_bytes(model, 1, 10, 0) - plain_bytes, 2 * kCachingValues);
  EXPECT_EQ(prefill_flops(model, 10).bf16 - plain_flops, 2 * 10 * kCachingValues);
}

}  // namespace
}  // namespace headrace
