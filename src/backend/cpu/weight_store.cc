#include "backend/cpu/weight_store.h"

#include <hwy/base.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "blocks/numbers.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

// So much of a file is packed before it is released, and is thus in memory twice.
constexpr int64_t kPieceBytes = 8 << 20;
constexpr int kBandsPerThread = 2;  // In a piece, at least.

template <typename T>
T& weight_at(const Matrix& matrix, int output, int input) {
  return reinterpret_cast<T*>(matrix.strip_of(output))[panel_index<T>(input, output % kStripWidth, kStripWidth)];
}

int64_t value_bytes(const Matrix& matrix) { return matrix.panels() * matrix.panel_bytes(); }

int64_t total_bytes(const Matrix& matrix) {
  const int64_t scales = scale_bytes(matrix.format, int64_t{matrix.panels()} * kPanelWidth, matrix.inputs);
  return value_bytes(matrix) + round_up<int64_t>(scales, 64);
}

// The rows of a matrix that share scales.
struct Band {
  int first_output;
  int outputs;
  Rows values;
};

Band read_band(const Weight& weight, Slice slice, const Matrix& matrix, int index, std::vector<float>& buffer) {
  const int first = index * kScaleBlock;
  const int outputs = std::min(kScaleBlock, matrix.outputs - first);
  buffer.resize(int64_t{outputs} * matrix.inputs);
  const Rows values{buffer.data(), matrix.inputs};
  if (!slice.transposed) {
    read_floats(weight, int64_t{slice.first_row + first} * weight.cols, std::ssize(buffer), buffer.data());
    return {first, outputs, values};
  }
  for (int input = 0; input < matrix.inputs; ++input) {
    float column[kScaleBlock];
    read_floats(weight, int64_t{slice.first_row + input} * weight.cols + first, outputs, column);
    for (int output = 0; output < outputs; ++output) values[output][input] = column[output];
  }
  return {first, outputs, values};
}

// Packs the inputs [first, end) of a band.
template <typename T, typename Encode>
void pack_block(const Band& band, int first, int end, const Matrix& matrix, Encode encode) {
  for (int row = 0; row < band.outputs; ++row) {
    T* column = &weight_at<T>(matrix, band.first_output + row, 0);
    const float* values = band.values[row];
    for (int input = first; input < end; ++input) column[panel_index<T>(input, 0, kStripWidth)] = encode(values[input]);
  }
}

// A weight that is not finite makes the scale NaN, so that it shows in the logits.
float block_scale(const Band& band, int first, int end) {
  float largest = 0;
  for (int row = 0; row < band.outputs; ++row) {
    for (const float value : std::span(band.values[row] + first, end - first)) {
      if (!std::isfinite(value)) return NAN;
      largest = std::max(largest, std::abs(value));
    }
  }
  return fp8_scale(largest);
}

void pack_band(const Band& band, const Matrix& matrix) {
  for (int first = 0; first < matrix.inputs; first += kScaleBlock) {
    const int end = std::min(first + kScaleBlock, matrix.inputs);
    if (matrix.format == WeightFormat::kFloat32) {
      pack_block<float>(band, first, end, matrix, std::identity());
    } else if (matrix.format == WeightFormat::kBFloat16) {
      pack_block<hwy::bfloat16_t>(band, first, end, matrix, [](float value) { return hwy::BF16FromF32(value); });
    } else {
      const float scale = matrix.block_scale(band.first_output, first) = block_scale(band, first, end);
      pack_block<uint8_t>(band, first, end, matrix, [scale](float value) { return to_e4m3_code(value / scale); });
    }
  }
}

// Whether the stored rows already consist of the matrix's words.
bool has_words(const Weight& weight, Slice slice) {
  const auto* stored = std::get_if<StoredValues>(&weight.values);
  return stored != nullptr && stored->dtype == DType::kBFloat16 && weight.format == WeightFormat::kBFloat16 &&
         weight.cols % 2 == 0 && !slice.transposed;
}

// Moves the words of a band into their places, unchanged.
void copy_words(const Weight& weight, Slice slice, const Matrix& matrix, int index, std::vector<float>& buffer) {
  const int words = matrix.inputs / 2;
  const int end = std::min((index + 1) * kScaleBlock, matrix.outputs);
  buffer.resize(int64_t{kStripWidth} * words);
  for (int first = index * kScaleBlock; first < end; first += kStripWidth) {
    const int outputs = std::min(kStripWidth, end - first);
    read_stored(weight, slice.first_row + first, outputs, reinterpret_cast<std::byte*>(buffer.data()));
    std::ranges::fill(std::span(buffer).subspan(outputs * words), 0.0F);
    interleave({buffer.data(), words}, words, reinterpret_cast<float*>(matrix.strip_of(first)));
  }
}

// One output's scales. The decoder reads E4M3's NaN as a number, so a row that has one gets a NaN scale.
void copy_scales(const std::byte* scales, bool has_nan, int output, const Matrix& matrix) {
  const auto copy_groups = [&]<typename T>(T /*type*/) {
    for (int input = 0; input < matrix.inputs; input += kScaleGroup, scales += sizeof(T)) {
      std::memcpy(&matrix.group_scale<T>(output, input), scales, sizeof(T));
    }
  };
  if (matrix.format == WeightFormat::kInt4) return copy_groups(uint16_t{});
  if (matrix.format == WeightFormat::kMxfp4) return copy_groups(uint8_t{});
  const bool has_blocks = matrix.format == WeightFormat::kFp8Block;
  float* first = has_blocks ? &matrix.block_scale(output, 0) : &matrix.channel_scale(output);
  if (!has_blocks || output % kScaleBlock == 0)
    std::memcpy(first, scales, scale_bytes(matrix.format, 1, matrix.inputs));
  if (has_nan) *first = NAN;
}

// Moves the codes and scales of a band into their places, unchanged.
void copy_band(const Weight& weight, const Matrix& matrix, int index) {
  const int first = index * kScaleBlock;
  const int outputs = std::min(kScaleBlock, matrix.outputs - first);
  std::vector<std::byte> codes(code_bytes(matrix.format, matrix.inputs));
  std::vector<std::byte> scales(scale_bytes(matrix.format, outputs, matrix.inputs));
  read_scales(weight, first, outputs, scales.data());
  const int64_t scale_stride = matrix.format == WeightFormat::kFp8Block ? 0 : std::ssize(scales) / outputs;
  const auto is_nan = [](std::byte code) { return (code | std::byte{0x80}) == std::byte{0xFF}; };
  for (int output = first; output < first + outputs; ++output) {
    read_codes(weight, output, 1, codes.data());
    std::byte* column = &weight_at<std::byte>(matrix, output, 0);
    for (size_t i = 0; i < codes.size(); ++i) column[i * kStripWidth] = codes[i];
    const bool has_nan = is_fp8(matrix.format) && std::ranges::any_of(codes, is_nan);
    copy_scales(&scales[(output - first) * scale_stride], has_nan, output, matrix);
  }
}

void load_band(const Weight& weight, Slice slice, const Matrix& matrix, int band, std::vector<float>& buffer) {
  if (is_packed(weight)) return copy_band(weight, matrix, band);
  if (has_words(weight, slice)) return copy_words(weight, slice, matrix, band, buffer);
  pack_band(read_band(weight, slice, matrix, band, buffer), matrix);
}

// Releases what the outputs [first, end) were read from.
void release_source(const Weight& weight, Slice slice, int first, int end) {
  if (!slice.transposed) slice = {slice.first_row + first, std::min(end, slice.rows) - first};
  for (const auto bytes : mapped_bytes(weight, slice.first_row, slice.rows)) release_mapped(bytes);
}

}  // namespace

const Matrix* WeightStore::add(const Weight& weight, Slice slice) {
  invariant(!is_packed(weight) || (slice.rows == weight.rows && !slice.transposed), "a packed weight is used whole");
  const Matrix matrix{.outputs = slice.transposed ? weight.cols : slice.rows,
                      .inputs = slice.transposed ? slice.rows : weight.cols,
                      .format = weight.format,
                      .activations = activations_};
  bytes_ += total_bytes(matrix);
  entries_.push_back({&weight, slice, matrix});
  return &entries_.back().matrix;
}

void WeightStore::load(ThreadPool& pool, bool from_mapped_files,
                       const std::function<void(int64_t, int64_t)>& on_progress) {
  region_ = Region(bytes_);
  std::vector<std::vector<float>> buffers(pool.size());
  int64_t done = 0;
  for (Entry& entry : entries_) {
    Matrix& matrix = entry.matrix;
    matrix.values = region_.data() + done;
    matrix.scales = matrix.values + value_bytes(matrix);
    const int bands = ceil_div(matrix.outputs, kScaleBlock);
    const int64_t band_bytes = kScaleBlock / kStripWidth * matrix.strip_bytes();
    const int piece = std::max(static_cast<int>(kPieceBytes / band_bytes), kBandsPerThread * pool.size());
    for (int first = 0; first < bands; first += piece) {
      pool.run(std::min(piece, bands - first), [&](int band, int thread) {
        load_band(*entry.weight, entry.slice, matrix, first + band, buffers[thread]);
      });
      if (from_mapped_files)
        release_source(*entry.weight, entry.slice, first * kScaleBlock, (first + piece) * kScaleBlock);
    }
    done += total_bytes(matrix);
    if (on_progress) on_progress(done, bytes_);
  }
}

std::vector<float> read_vector(const Weight& weight) {
  std::vector<float> values(weight.size());
  read_floats(weight, 0, weight.size(), values.data());
  return values;
}

void read_row(const Weight& weight, int row, float* out) {
  read_floats(weight, int64_t{row} * weight.cols, weight.cols, out);
  if (weight.format != WeightFormat::kBFloat16) return;
  for (float& value : std::span(out, weight.cols)) value = hwy::F32FromBF16(hwy::BF16FromF32(value));
}

void read_row(const Matrix& matrix, int row, float* out) {
  for (int input = 0; input < matrix.inputs; ++input) {
    out[input] = matrix.format == WeightFormat::kFloat32
                     ? weight_at<float>(matrix, row, input)
                     : hwy::F32FromBF16(weight_at<hwy::bfloat16_t>(matrix, row, input));
  }
}

}  // namespace headrace::cpu
