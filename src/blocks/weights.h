// Weights as a block declares them: where the values come from, and the format that a back end keeps them in.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "core/dtype.h"
#include "core/portable.h"

namespace headrace {

// A quantised value is its code times its scale. A product with either kind of FP8 may round its input to E4M3 too,
// with a scale for each token and kScaleBlock channels. A product with a 4-bit format takes its input as it is.
enum class WeightFormat : uint8_t {
  kFloat32,
  kBFloat16,
  // E4M3 in blocks of kScaleBlock x kScaleBlock, counted from the tensor's first row and column; edge blocks may be
  // partial. A block has an fp32 scale. Unless the weight is_packed(), that is fp8_scale(max |w|), and the block holds
  // w / scale, rounded to nearest even.
  kFp8Block,
  kFp8Channel,  // E4M3, with an fp32 scale for each row.
  // Two codes in a byte, the even column's in the low half. kScaleGroup, which divides `cols`, share a scale.
  kInt4,   // (code - 8) * a BF16 scale
  kMxfp4,  // E2M1 * 2^(a scale byte - 127); the byte 255 is NaN.
};

inline constexpr int kScaleBlock = 128;
inline constexpr int kScaleGroup = 32;
inline constexpr float kFp8Max = 448.0F;

// The floor keeps an all-zero block finite.
HEADRACE_PORTABLE constexpr float fp8_scale(float largest_magnitude) {
  return (largest_magnitude > 1e-30F ? largest_magnitude : 1e-30F) / kFp8Max;
}

HEADRACE_PORTABLE constexpr bool is_fp8(WeightFormat format) {
  return format == WeightFormat::kFp8Block || format == WeightFormat::kFp8Channel;
}

HEADRACE_PORTABLE constexpr bool is_4bit(WeightFormat format) {
  return format == WeightFormat::kInt4 || format == WeightFormat::kMxfp4;
}

// Of one value. For the 4-bit formats, use code_bytes().
HEADRACE_PORTABLE constexpr int size_of(WeightFormat format) {
  return format == WeightFormat::kFloat32 ? 4 : format == WeightFormat::kBFloat16 ? 2 : 1;
}

// Of so many values, without their scales.
HEADRACE_PORTABLE constexpr int64_t code_bytes(WeightFormat format, int64_t values) {
  return is_4bit(format) ? values / 2 : values * size_of(format);
}

// Of the scales of a matrix, which form a row-major array.
HEADRACE_PORTABLE constexpr int64_t scale_bytes(WeightFormat format, int64_t rows, int64_t cols) {
  if (is_4bit(format)) return rows * (cols / kScaleGroup) * (format == WeightFormat::kInt4 ? 2 : 1);
  if (format == WeightFormat::kFp8Channel) return rows * 4;
  if (format != WeightFormat::kFp8Block) return 0;
  return ceil_div<int64_t>(rows, kScaleBlock) * ceil_div<int64_t>(cols, kScaleBlock) * 4;
}

// Which row of a stored tensor each row of a weight is.
struct RowOrder {
  // A weight that is interleaved with others lies in runs of `run` rows, whose starts are `stride` rows apart.
  int first = 0;
  int run = INT_MAX;
  int stride = 0;
  // The last 2 * pairs rows of every `head` rows are stored pair after pair. The weight has the pairs' first rows, and
  // then their second rows.
  int head = 1;
  int pairs = 0;

  int64_t operator[](int row) const {
    if (const int paired = row % head - (head - 2 * pairs); paired >= 0) {
      row += paired % pairs * 2 + paired / pairs - paired;
    }
    return first + int64_t{row / run} * stride + row % run;
  }
};

// An unquantised tensor in a mapped checkpoint, which outlives the model. It need not be aligned.
struct StoredValues {
  DType dtype;
  const std::byte* data;
  RowOrder order = {};
  int column_stride = 0;  // If not 0, the tensor is stored transposed, and its columns are this many values apart.
  float offset = 0;  // Added to each value, for norms that are stored as differences from one. Only vectors have it.
};

// A quantised tensor in a mapped checkpoint. A weight has the same format, or else is widened to an unquantised one.
struct PackedValues {
  WeightFormat format;
  const std::byte* codes;
  const std::byte* scales;
  DType scale_dtype = DType::kFloat32;  // Only FP8 has a choice.
  bool has_one_scale = false;           // For all the blocks of kFp8Block.
  RowOrder order = {};
};

// `--load-format dummy`: values that are uniform in center +- spread, and the same on every back end.
struct RandomValues {
  uint64_t seed;
  float center;
  float spread;

  HEADRACE_PORTABLE float operator[](uint64_t index) const {
    return center + spread * (2.0F * random_unit(seed, index) - 1.0F);
  }
};

// Where a weight lies in the larger matrix that its values describe. What it has beyond that matrix is zero.
struct WeightSlice {
  int first_row = 0;
  int first_col = 0;
  int whole_rows = 0;
  int whole_cols = 0;
};

// A matrix [rows, cols] that maps cols inputs to rows outputs, or a vector [1, cols].
struct Weight {
  std::string name;
  int rows = 0;
  int cols = 0;
  WeightFormat format = WeightFormat::kFloat32;  // Vectors and filters are always kept in fp32.
  std::variant<StoredValues, RandomValues, PackedValues> values;
  std::optional<WeightSlice> slice = {};

  int64_t size() const { return int64_t{rows} * cols; }
  WeightSlice in_whole() const { return slice.value_or(WeightSlice{.whole_rows = rows, .whole_cols = cols}); }
  int whole_rows() const { return in_whole().whole_rows; }
};

// Whether the weight's codes and scales are given, so that a back end only copies them. That is always so for
// kFp8Channel, kInt4 and kMxfp4, where RandomValues are rounded under scales that vary. A back end converts any other
// weight to its format, from read_floats() or, more directly, from its RandomValues or from read_stored().
bool is_packed(const Weight& weight);

// Writes the values [first, first + count) of any weight, in row-major order: code times scale if it is stored
// quantised or is_packed(), and otherwise as they are before any change of format.
void read_floats(const Weight& weight, int64_t first, int64_t count, float* out);

// For a matrix with StoredValues: writes rows * cols values of their dtype, in row-major order.
void read_stored(const Weight& weight, int first_row, int rows, std::byte* out);

// For a weight that is_packed(): write code_bytes(format, rows * cols) and scale_bytes(format, rows, cols) bytes, in
// row-major order. For the scales of kFp8Block, `first_row` is a multiple of kScaleBlock.
void read_codes(const Weight& weight, int first_row, int rows, std::byte* out);
void read_scales(const Weight& weight, int first_row, int rows, std::byte* out);

// The parts of the mapped files that hold these rows' values or codes, to release once they have been read.
std::vector<std::span<const std::byte>> mapped_bytes(const Weight& weight, int first_row, int rows);

}  // namespace headrace
