// A slice of a weight has the values of the whole, however they are stored and read.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <vector>

#include "blocks/shard.h"

namespace headrace {
namespace {

using enum WeightFormat;

constexpr int kRows = 384;
constexpr int kCols = 448;

// Finite as codes of every format, and as scales and values of every type.
const std::byte* arbitrary_bytes() {
  static const std::vector<std::byte> bytes = [] {
    std::vector<std::byte> all(size_t{8} * kRows * kCols);
    for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<std::byte>((random_bits(1, i) & 0x8F) | 0x30);
    return all;
  }();
  return bytes.data();
}

std::vector<Weight> wholes() {
  const std::byte* bytes = arbitrary_bytes();
  constexpr RowOrder kInterleaved{.first = 128, .run = 128, .stride = 256};
  constexpr RowOrder kPaired{.head = 192, .pairs = 32};
  std::vector<Weight> all;
  const auto add = [&](WeightFormat format, const decltype(Weight::values)& values) {
    all.push_back({std::to_string(all.size()), kRows, kCols, format, values});
  };
  for (const RowOrder& order : {kInterleaved, kPaired}) {
    add(kBFloat16, StoredValues{DType::kBFloat16, bytes, order});
    add(kFloat32, StoredValues{DType::kFloat32, bytes, order, 2 * kRows});
    for (const WeightFormat format : {kFp8Block, kFp8Channel, kInt4, kMxfp4}) {
      add(format, PackedValues{.format = format, .codes = bytes, .scales = bytes + 1, .order = order});
    }
  }
  add(kFp8Block, PackedValues{.format = kFp8Block, .codes = bytes, .scales = bytes, .has_one_scale = true});
  for (const WeightFormat format : {kBFloat16, kFp8Channel, kInt4, kMxfp4}) add(format, RandomValues{5, 0, 1});
  return all;
}

std::vector<float> read_all(const Weight& weight) {
  std::vector<float> values(weight.size(), -1);
  read_floats(weight, 0, weight.size(), values.data());
  return values;
}

// As a back end gets them.
std::vector<float> read_bytes(const Weight& weight) {
  std::vector<std::byte> data(4 * weight.size(), std::byte{0x11});
  std::vector<std::byte> scales = data;
  Weight copy{"copy", weight.rows, weight.cols, weight.format};
  if (is_packed(weight)) {
    read_codes(weight, 0, weight.rows, data.data());
    read_scales(weight, 0, weight.rows, scales.data());
    copy.values = PackedValues{weight.format, data.data(), scales.data()};
  } else if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    read_stored(weight, 0, weight.rows, data.data());
    copy.values = StoredValues{stored->dtype, data.data()};
  } else {
    return read_all(weight);
  }
  return read_all(copy);
}

std::vector<float> part_of(const Weight& whole, const Weight& part) {
  const std::vector<float> all = read_all(whole);
  const WeightSlice slice = part.in_whole();
  std::vector<float> values;
  for (int row = slice.first_row; row < slice.first_row + part.rows; ++row) {
    for (int col = slice.first_col; col < slice.first_col + part.cols; ++col) {
      values.push_back(row < whole.rows && col < whole.cols ? all[row * whole.cols + col] : 0);
    }
  }
  return values;
}

TEST(Slices, HaveTheValuesOfTheWholeAndZerosBeyondIt) {
  struct Cut {
    int first_row, rows, first_col, cols;
  };
  const std::vector<Cut> cuts = {{128, 256, 0, kCols}, {192, 64, 0, kCols}, {256, 256, 0, kCols}, {512, 128, 0, kCols},
                                 {0, kRows, 128, 256}, {0, kRows, 192, 64}, {0, kRows, 384, 256}, {0, kRows, 512, 128}};
  for (const Weight& whole : wholes()) {
    for (const auto& [first_row, rows, first_col, cols] : cuts) {
      SCOPED_TRACE(fmt::format("weight {} from row {} and column {}", whole.name, first_row, first_col));
      Weight part = whole;
      part.rows = rows;
      part.cols = cols;
      part.slice = {first_row, first_col, kRows, kCols};
      const std::vector<float> expected = part_of(whole, part);
      EXPECT_TRUE(read_all(part) == expected);
      EXPECT_TRUE(read_bytes(part) == expected);
    }
  }
}

TEST(Slices, TouchOnlyTheirRowsOfTheFile) {
  Weight part{"part", 256, kCols, kBFloat16, StoredValues{DType::kBFloat16, arbitrary_bytes()}};
  part.slice = {256, 0, kRows, kCols};
  const auto pieces = mapped_bytes(part, 0, part.rows);
  ASSERT_EQ(pieces.size(), 1);
  EXPECT_EQ(pieces[0].data(), arbitrary_bytes() + 256 * kCols * 2);
  EXPECT_EQ(pieces[0].size(), 128 * kCols * 2);
}

TEST(Slices, AreWidenedWhereHeadsCutScaleBlocks) {
  const PackedValues codes{kFp8Block, arbitrary_bytes(), arbitrary_bytes()};
  const GroupedAttention whole{.heads = 6,
                               .kv_heads = 2,
                               .head_size = 64,
                               .query = {"query", 384, kCols, kFp8Block, codes},
                               .key = {"key", 128, kCols, kFp8Block, codes},
                               .value = {"value", 128, kCols, kFp8Block, codes},
                               .output = {"output", kCols, 384, kFp8Block, codes}};
  const Model model = shard({.blocks = {whole}}, {{.tensor = 2}, 1});
  const auto& part = std::get<GroupedAttention>(model.blocks[0]);
  EXPECT_EQ(part.query.format, kBFloat16);
  EXPECT_EQ(part.output.format, kBFloat16);
  EXPECT_EQ(part.key.format, kFp8Block);
  EXPECT_TRUE(read_bytes(part.query) == part_of(whole.query, part.query));
  EXPECT_TRUE(read_bytes(part.output) == part_of(whole.output, part.output));
  EXPECT_TRUE(read_bytes(part.key) == part_of(whole.key, part.key));
}

}  // namespace
}  // namespace headrace
