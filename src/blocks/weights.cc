#include "blocks/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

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

// Consecutive values of one row of the whole matrix, of which the weight may be a slice.
struct Stretch {
  int row = 0;
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

// Where these columns of a weight's row lie, without those that are padding.
Stretch locate(const Weight& weight, int row, int first, int count) {
  const WeightSlice slice = weight.in_whole();
  row += slice.first_row;
  first += slice.first_col;
  return {row, first, row < slice.whole_rows ? std::clamp(slice.whole_cols - first, 0, count) : 0};
}

// Calls read(stretch, out) for the values [first, first + count), which take `bytes_of(n)` bytes in `out` for n of
// them, and fills the padding with zeros.
template <typename BytesOf, typename Read>
void read_stretches(const Weight& weight, int64_t first, int64_t count, std::byte* out, BytesOf bytes_of, Read read) {
  for (const int64_t end = first + count; first < end;) {
    const auto col = static_cast<int>(first % weight.cols);
    const auto cols = static_cast<int>(std::min<int64_t>(end - first, weight.cols - col));
    const Stretch stretch = locate(weight, static_cast<int>(first / weight.cols), col, cols);
    if (stretch.count > 0) read(stretch, out);
    std::fill(out + bytes_of(stretch.count), out + bytes_of(cols), std::byte{0});
    out += bytes_of(cols);
    first += cols;
  }
}

// Of a value of the whole matrix.
int64_t scale_index(const Weight& weight, int row, int col) {
  const WeightFormat format = code_format(weight);
  const int cols = weight.in_whole().whole_cols;
  const int length = columns_per_scale(format, cols);
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  if (packed != nullptr && packed->has_one_scale) return 0;
  const int64_t scale_row = packed == nullptr ? row : packed->order[row] / (format == kFp8Block ? kScaleBlock : 1);
  return scale_row * ceil_div(cols, length) + col / length;
}

float scale_at(const Weight& weight, int row, int col) {
  const WeightFormat format = code_format(weight);
  const int64_t index = scale_index(weight, row, col);
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  if (packed == nullptr) return random_scale(std::get<RandomValues>(weight.values), format, index);
  if (format == kMxfp4) return from_e8m0(std::to_integer<uint8_t>(packed->scales[index]));
  const DType dtype = format == kInt4 ? DType::kBFloat16 : packed->scale_dtype;
  float scale = 0;
  to_floats(dtype, packed->scales + index * size_of(dtype), 1, &scale);
  return scale;
}

// Calls visit(part, scale) for each part of the stretch that has one scale.
template <typename Visit>
void for_each_scale(const Weight& weight, Stretch stretch, Visit visit) {
  const int length = columns_per_scale(code_format(weight), weight.in_whole().whole_cols);
  for (int col = stretch.first; col < stretch.end();) {
    const int stop = std::min(stretch.end(), round_up(col + 1, length));
    visit(Stretch{stretch.row, col, stop - col}, scale_at(weight, stretch.row, col));
    col = stop;
  }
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

int64_t first_index(const Weight& weight, int64_t row) { return row * weight.in_whole().whole_cols; }

// The stretch has whole bytes.
void copy_codes(const Weight& weight, Stretch stretch, std::byte* out) {
  const WeightFormat format = code_format(weight);
  if (const auto* packed = std::get_if<PackedValues>(&weight.values)) {
    const int64_t first = first_index(weight, packed->order[stretch.row]) + stretch.first;
    std::memcpy(out, packed->codes + code_bytes(format, first), code_bytes(format, stretch.count));
    return;
  }
  const RandomValues random = std::get<RandomValues>(weight.values);
  const int64_t first = first_index(weight, stretch.row);
  for_each_scale(weight, stretch, [&](Stretch part, float scale) {
    const float inverse = 1 / scale;
    const auto code = [&](int col) { return std::byte{encode(format, random[first + col] * inverse)}; };
    for (int col = part.first; col < part.end(); col += is_4bit(format) ? 2 : 1) {
      *out++ = is_4bit(format) ? code(col) | code(col + 1) << 4 : code(col);
    }
  });
}

void decode_stretch(const Weight& weight, Stretch stretch, float* out) {
  const WeightFormat format = code_format(weight);
  const int per_byte = is_4bit(format) ? 2 : 1;
  const int first = stretch.first - stretch.first % per_byte;
  const int count = round_up(stretch.end(), per_byte) - first;
  std::vector<std::byte> codes(code_bytes(format, count));
  copy_codes(weight, {stretch.row, first, count}, codes.data());
  for_each_scale(weight, stretch, [&](Stretch part, float scale) {
    for (int col = part.first; col < part.end(); ++col) *out++ = decode(format, codes.data(), col - first) * scale;
  });
}

// In tiles, so that both sides stay in the cache.
template <int kSize>
void transpose(const Weight& weight, int first_row, int rows, std::byte* out) {
  constexpr int kTile = 32;
  const auto& stored = std::get<StoredValues>(weight.values);
  if (weight.slice) std::fill_n(out, int64_t{rows} * weight.cols * kSize, std::byte{0});
  for (int tile = 0; tile < weight.cols; tile += kTile) {
    for (int row = 0; row < rows; ++row) {
      const Stretch stretch = locate(weight, first_row + row, tile, std::min(kTile, weight.cols - tile));
      const int64_t source = stored.order[stretch.row] + int64_t{stretch.first} * stored.column_stride;
      std::byte* to = out + (int64_t{row} * weight.cols + tile) * kSize;
      for (int64_t i = 0; i < stretch.count; ++i) {
        std::memcpy(to + i * kSize, stored.data + (source + i * stored.column_stride) * kSize, kSize);
      }
    }
  }
}

const std::byte* start_of(const Weight& weight, const StoredValues& stored, Stretch stretch) {
  return stored.data + (first_index(weight, stored.order[stretch.row]) + stretch.first) * size_of(stored.dtype);
}

void widen_transposed(const Weight& weight, DType dtype, int64_t first, int64_t count, float* out) {
  const auto first_row = static_cast<int>(first / weight.cols);
  const int rows = static_cast<int>(ceil_div<int64_t>(first + count, weight.cols)) - first_row;
  std::vector<std::byte> values(int64_t{rows} * weight.cols * size_of(dtype));
  read_stored(weight, first_row, rows, values.data());
  to_floats(dtype, values.data() + first % weight.cols * size_of(dtype), count, out);
}

void widen_stretch(const Weight& weight, Stretch stretch, float* out) {
  if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    to_floats(stored->dtype, start_of(weight, *stored, stretch), stretch.count, out);
    if (stored->offset == 0) return;
    for (float& value : std::span(out, stretch.count)) value += stored->offset;
  } else if (std::holds_alternative<RandomValues>(weight.values) && !is_packed(weight)) {
    const RandomValues values = std::get<RandomValues>(weight.values);  // A copy, which `out` cannot alias.
    const int64_t first = first_index(weight, stretch.row) + stretch.first;
    for (int i = 0; i < stretch.count; ++i) out[i] = values[first + i];
  } else {
    decode_stretch(weight, stretch, out);
  }
}

}  // namespace

bool is_packed(const Weight& weight) {
  if (weight.format == kFp8Block) return std::holds_alternative<PackedValues>(weight.values);
  return weight.format != kFloat32 && weight.format != kBFloat16;
}

void read_floats(const Weight& weight, int64_t first, int64_t count, float* out) {
  invariant(first >= 0 && count >= 0 && count <= weight.size() - first, "a read stays inside its weight");
  const auto* stored = std::get_if<StoredValues>(&weight.values);
  if (stored != nullptr && stored->column_stride != 0)
    return widen_transposed(weight, stored->dtype, first, count, out);
  read_stretches(
      weight, first, count, reinterpret_cast<std::byte*>(out), [](int values) { return values * sizeof(float); },
      [&](Stretch stretch, std::byte* to) { widen_stretch(weight, stretch, reinterpret_cast<float*>(to)); });
}

void read_stored(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  const auto& stored = std::get<StoredValues>(weight.values);
  const int64_t size = size_of(stored.dtype);
  if (stored.column_stride != 0) return (size == 2 ? transpose<2> : transpose<4>)(weight, first_row, rows, out);
  read_stretches(
      weight, int64_t{first_row} * weight.cols, int64_t{rows} * weight.cols, out,
      [&](int values) { return values * size; },
      [&](Stretch stretch, std::byte* to) {
        std::memcpy(to, start_of(weight, stored, stretch), stretch.count * size);
      });
}

void read_codes(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  read_stretches(
      weight, int64_t{first_row} * weight.cols, int64_t{rows} * weight.cols, out,
      [&](int values) { return code_bytes(weight.format, values); },
      [&](Stretch stretch, std::byte* to) { copy_codes(weight, stretch, to); });
}

void read_scales(const Weight& weight, int first_row, int rows, std::byte* out) {
  check_rows(weight, first_row, rows);
  const WeightFormat format = weight.format;
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  const int64_t size = scale_bytes(format, 1, kScaleGroup);  // Of one scale.
  const int64_t row_bytes = scale_bytes(format, 1, weight.cols);
  const int shift = format == kMxfp4 ? 23 : format == kInt4 ? 16 : 0;
  for (int row = first_row; row < first_row + rows; row += format == kFp8Block ? kScaleBlock : 1, out += row_bytes) {
    std::fill_n(out, row_bytes, std::byte{0});
    const Stretch stretch = locate(weight, row, 0, weight.cols);
    if (stretch.count == 0) continue;
    if (packed != nullptr && is_4bit(format)) {
      const int64_t first = scale_index(weight, stretch.row, stretch.first);
      std::memcpy(out, packed->scales + first * size, scale_bytes(format, 1, stretch.count));
      continue;
    }
    for_each_scale(weight, stretch, [&, to = out](Stretch /*part*/, float scale) mutable {
      const uint32_t bits = std::bit_cast<uint32_t>(scale) >> shift;
      std::memcpy(std::exchange(to, to + size), &bits, size);
    });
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
  const WeightSlice slice = weight.in_whole();
  const int first = slice.first_row + first_row;
  const auto add_rows = [&](const std::byte* data, const RowOrder& order, int64_t bytes) {
    for (int row = first; row < std::min(first + rows, slice.whole_rows); ++row) add(data + order[row] * bytes, bytes);
  };
  if (const auto* packed = std::get_if<PackedValues>(&weight.values)) {
    add_rows(packed->codes, packed->order, code_bytes(packed->format, slice.whole_cols));
  } else if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    const int64_t size = size_of(stored->dtype);
    if (stored->column_stride == 0) {
      add_rows(stored->data, stored->order, slice.whole_cols * size);
    } else {
      add(stored->data, slice.whole_cols * size * stored->column_stride);
    }
  }
  return pieces;
}

}  // namespace headrace
