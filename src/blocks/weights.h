// Weights as a block declares them: where the values come from, and the format that a back end keeps them in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "core/dtype.h"
#include "core/portable.h"

namespace headrace {

enum class WeightFormat : uint8_t {
  kFloat32,
  kBFloat16,
  // E4M3 in blocks of kScaleBlock x kScaleBlock, counted from the tensor's first row and column; edge blocks may be
  // partial. A block has the fp32 scale fp8_scale(max |w|) and holds w / scale, rounded to nearest even.
  kFp8Block,
};

inline constexpr int kScaleBlock = 128;
inline constexpr float kFp8Max = 448.0F;

// The floor keeps an all-zero block finite.
HEADRACE_PORTABLE constexpr float fp8_scale(float largest_magnitude) {
  return (largest_magnitude > 1e-30F ? largest_magnitude : 1e-30F) / kFp8Max;
}

constexpr int size_of(WeightFormat format) {
  return format == WeightFormat::kFloat32 ? 4 : format == WeightFormat::kBFloat16 ? 2 : 1;
}

// Row-major values in a mapped checkpoint, which outlives the model. They need not be aligned.
struct StoredValues {
  DType dtype;
  const std::byte* data;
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

// How a weight divides among tensor-parallel ranks.
enum class Split : uint8_t { kReplicated, kRows, kColumns };

// A matrix [rows, cols] that maps cols inputs to rows outputs, or a vector [1, cols].
struct Weight {
  std::string name;
  int rows = 0;
  int cols = 0;
  WeightFormat format = WeightFormat::kFloat32;  // Vectors and filters are always kept in fp32.
  Split split = Split::kReplicated;
  std::variant<StoredValues, RandomValues> values;

  int64_t size() const { return int64_t{rows} * cols; }
};

// Writes the values [first, first + count) of `weight`, in row-major order, as they are before any change of format.
void read_floats(const Weight& weight, int64_t first, int64_t count, float* out);

}  // namespace headrace
