// Weights as a block declares them: where the values come from, and the format that a back end keeps them in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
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
  // A weight that is interleaved with others lies in runs of `run` values, whose starts are `stride` values apart.
  int64_t run = INT64_MAX;
  int64_t stride = 0;
  float offset = 0;  // Added to each value, for norms that are stored as differences from one. Only vectors have it.

  // Calls `visit` with the bytes of the values [first, first + count), in order and in as few pieces as they lie in.
  template <typename Visit>
  void for_each_piece(int64_t first, int64_t count, Visit visit) const {
    for (const int64_t end = first + count; first < end;) {
      const int64_t length = std::min(end - first, run - first % run);
      visit(std::span(data + (first / run * stride + first % run) * size_of(dtype), length * size_of(dtype)));
      first += length;
    }
  }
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
