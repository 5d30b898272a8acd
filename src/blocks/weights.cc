#include "blocks/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "blocks/numbers.h"
#include "core/error.h"

namespace headrace {
namespace {

using enum WeightFormat;

constexpr int kInt4Zero = 8;

void check_rows(const Weight& weight, int first_row, int rows) {
  invariant(first_row >= 0 && rows >= 0 && rows <= weight.rows - first_row, "a read stays inside its weight");
}

// The format of the codes, which a widened weight does not keep.
WeightFormat code_format(const Weight& weight) {
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  return packed != nullptr ? packed->format : weight.format;
}

int columns_per_scale(WeightFormat format, int cols) {
  return is_4bit(format) ? kScaleGroup : format == kFp8Block ? kScaleBlock : cols;
}

// Large enough for any of the values, and up to twice that, so that a scale in the wrong place shows.
float random_scale(const RandomValues& random, WeightFormat format, int64_t index) {
  const float bound = std::max(std::abs(random.center) + random.spread, 1e-30F);
  const float slack = 1 + random_unit(~random.seed, index);
  if (format == kFp8Channel) return bound * slack / kFp8Max;
  const auto bits = std::bit_cast<uint32_t>(bound * slack / (format == kInt4 ? 7.0F : 6.0F));
  const uint32_t dropped = format == kInt4 ? 0xFFFFU : 0x7FFFFFU;
  return std::bit_cast<float>((bits + dropped) & ~dropped);
}

// The scale of a row's n-th run of columns_per_scale() columns.
float scale_at(const Weight& weight, int row, int run) {
  const WeightFormat format = code_format(weight);
  const int64_t runs = ceil_div(weight.cols, columns_per_scale(format, weight.cols));
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  if (packed == nullptr) return random_scale(std::get<RandomValues>(weight.values), format, row * runs + run);

  const int64_t scale_row = packed->order[row] / (format == kFp8Block ? kScaleBlock : 1);
  const int64_t index = packed->has_one_scale ? 0 : scale_row * runs + run;
  if (format == kMxfp4) return from_e8m0(std::to_integer<uint8_t>(packed->scales[index]));
  const DType dtype = format == kInt4 ? DType::kBFloat16 : packed->scale_dtype;
  float scale = 0;
  to_floats(dtype, packed->scales + index * size_of(dtype), 1, &scale);
  return scale;
}

uint8_t encode(WeightFormat format, float value) {
  if (format == kInt4) return static_cast<uint8_t>(std::lround(value + kInt4Zero));
  return format == kMxfp4 ? to_e2m1_code(value) : to_e4m3_code(value);
}

float decode(WeightFormat format, const std::byte* codes, int col) {
  if (is_fp8(format)) return from_e4m3(std::to_integer<uint8_t>(codes[col]));
  const auto code = static_cast<uint8_t>(std::to_integer<int>(codes[col / 2]) >> (col % 2 * 4) & 0xF);
  return format == kInt4 ? static_cast<float>(code - kInt4Zero) : from_e2m1(code);
}

void encode_random_row(const Weight& weight, int row, std::byte* out) {
  const RandomValues random = std::get<RandomValues>(weight.values);
  const WeightFormat format = weight.format;
  const int length = columns_per_scale(format, weight.cols);
  const int64_t first = int64_t{row} * weight.cols;
  for (int start = 0; start < weight.cols; start += length) {
    const float inverse = 1 / scale_at(weight, row, start / length);
    const auto code = [&](int col) { return std::byte{encode(format, random[first + col] * inverse)}; };
    for (int col = start; col < start + length; col += is_4bit(format) ? 2 : 1) {
      *out++ = is_4bit(format) ? code(col) | code(col + 1) << 4 : code(col);
    }
  }
}

void copy_row_codes(const Weight& weight, int row, std::byte* out) {
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  if (packed == nullptr) return encode_random_row(weight, row, out);
  const int64_t bytes = code_bytes(packed->format, weight.cols);
  std::memcpy(out, packed->codes + packed->order[row] * bytes, bytes);
}

void decode_row(const Weight& weight, int row, int first_col, int cols, float* out) {
  const WeightFormat format = code_format(weight);
  std::vector<std::byte> codes(code_bytes(format, weight.cols));
  copy_row_codes(weight, row, codes.data());
  const int length = columns_per_scale(format, weight.cols);
  for (int col = first_col, end = first_col + cols; col < end;) {
    const float scale = scale_at(weight, row, col / length);
    for (const int stop = std::min(end, round_up(col + 1, length)); col < stop; ++col) {
      *out++ = decode(format, codes.data(), col) * scale;
    }
  }
}

// In tiles, so that both sides stay in the cache.
template <int kSize>
void transpose(const StoredValues& stored, int first_row, int rows, int cols, std::byte* out) {
  constexpr int kTile = 32;
  for (int tile = 0; tile < cols; tile += kTile) {
    for (int row = 0; row < rows; ++row) {
      const std::byte* source = stored.data + stored.order[first_row + row] * kSize;
      for (int64_t col = tile; col < std::min(tile + kTile, cols); ++col) {
        std::memcpy(out + (int64_t{row} * cols + col) * kSize, source + col * stored.column_stride * kSize, kSize);
      }
    }
  }
}

// Calls visit(row, first column, columns) for the values [first, first + count).
template <typename Visit>
void for_each_row(const Weight& weight, int64_t first, int64_t count, Visit visit) {
  for (const int64_t end = first + count; first < end;) {
    const auto col = static_cast<int>(first % weight.cols);
    const auto cols = static_cast<int>(std::min<int64_t>(end - first, weight.cols - col));
    visit(static_cast<int>(first / weight.cols), col, cols);
    first += cols;
  }
}

void widen_stored(const Weight& weight, const StoredValues& stored, int64_t first, int64_t count, float* out) {
  const int size = size_of(stored.dtype);
  if (stored.column_stride != 0) {
    const auto first_row = static_cast<int>(first / weight.cols);
    const int rows = static_cast<int>(ceil_div<int64_t>(first + count, weight.cols)) - first_row;
    std::vector<std::byte> values(int64_t{rows} * weight.cols * size);
    read_stored(weight, first_row, rows, values.data());
    return to_floats(stored.dtype, values.data() + first % weight.cols * size, count, out);
  }
  for_each_row(weight, first, count, [&](int row, int col, int cols) {
    to_floats(stored.dtype, stored.data + (stored.order[row] * weight.cols + col) * size, cols, out);
    out += cols;
  });
}

}  // namespace

bool is_packed(const Weight& weight) {
  if (weight.format == kFp8Block) return std::holds_alternative<PackedValues>(weight.values);
  return weight.format != kFloat32 && weight.format != kBFloat16;
}

void read_floats(const Weight& weight, int64_t first, int64_t count, float* out) {
  invariant(first >= 0 && count >= 0 && count <= weight.size() - first, "a read stays inside its weight");
  if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    widen_stored(weight, *stored, first, count, out);
    if (stored->offset == 0) return;
    for (float& value : std::span(out, count)) value += stored->offset;
  } else if (std::holds_alternative<RandomValues>(weight.values) && !is_packed(weight)) {
    const RandomValues values = std::get<RandomValues>(weight.values);  // A copy, which `out` cannot alias.
    for (int64_t i = 0; i < count; ++i) out[i] = values[first + i];
  } else {
    for_each_row(weight, first, count, [&](int row, int col, int cols) {
      decode_row(weight, row, col, cols, out);
      out += cols;
    });
  }
}

void read_stored(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  const auto& stored = std::get<StoredValues>(weight.values);
  if (stored.column_stride != 0) {
    return (size_of(stored.dtype) == 2 ? transpose<2> : transpose<4>)(stored, first_row, rows, weight.cols, out);
  }
  const int64_t bytes = int64_t{weight.cols} * size_of(stored.dtype);
  for (int row = 0; row < rows; ++row) {
    std::memcpy(out + row * bytes, stored.data + stored.order[first_row + row] * bytes, bytes);
  }
}

void read_codes(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  const int64_t bytes = code_bytes(weight.format, weight.cols);
  for (int row = 0; row < rows; ++row) copy_row_codes(weight, first_row + row, out + row * bytes);
}

void read_scales(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  const int64_t bytes = scale_bytes(weight.format, 1, weight.cols);
  const int runs = ceil_div(weight.cols, columns_per_scale(weight.format, weight.cols));
  const int64_t size = bytes / runs;
  const int step = weight.format == kFp8Block ? kScaleBlock : 1;
  for (int row = first_row; row < first_row + rows; row += step, out += bytes) {
    if (packed != nullptr && is_4bit(weight.format)) {
      std::memcpy(out, packed->scales + packed->order[row] * bytes, bytes);
      continue;
    }
    for (int run = 0; run < runs; ++run) {
      const int shift = weight.format == kMxfp4 ? 23 : weight.format == kInt4 ? 16 : 0;
      const uint32_t bits = std::bit_cast<uint32_t>(scale_at(weight, row, run)) >> shift;
      std::memcpy(out + run * size, &bits, size);
    }
  }
}

std::vector<std::span<const std::byte>> mapped_bytes(const Weight& weight, int first_row, int rows) {
  std::vector<std::span<const std::byte>> pieces;
  const auto add = [&](const std::byte* data, int64_t bytes) {
    if (!pieces.empty() && pieces.back().data() + pieces.back().size() == data) {
      pieces.back() = {pieces.back().data(), data + bytes};
    } else {
      pieces.emplace_back(data, bytes);
    }
  };
  const auto add_rows = [&](const std::byte* data, const RowOrder& order, int64_t bytes) {
    for (int row = first_row; row < first_row + rows; ++row) add(data + order[row] * bytes, bytes);
  };
  if (const auto* packed = std::get_if<PackedValues>(&weight.values)) {
    add_rows(packed->codes, packed->order, code_bytes(packed->format, weight.cols));
  } else if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    const int64_t size = size_of(stored->dtype);
    if (stored->column_stride == 0) {
      add_rows(stored->data, stored->order, weight.cols * size);
    } else {
      add(stored->data, weight.cols * size * stored->column_stride);
    }
  }
  return pieces;
}

}  // namespace headrace
