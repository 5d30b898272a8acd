#include "backend/cpu/weight_store.h"

#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace headrace::cpu {
namespace {

int64_t value_bytes(const Matrix& matrix) {
  return int64_t{matrix.panels()} * kPanelWidth * matrix.depth() * size_of(matrix.format);
}

int64_t total_bytes(const Matrix& matrix) {
  const bool scaled = matrix.format == WeightFormat::kFp8Block;
  const int64_t scales = scaled ? ceil_div(matrix.outputs, kScaleBlock) * matrix.scale_columns() : 0;
  return value_bytes(matrix) + round_up<int64_t>(scales * sizeof(float), 64);
}

// Rounds to nearest even, and saturates.
uint8_t to_e4m3(float value) {
  const float magnitude = std::min(kFp8Max, std::abs(value));
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  // The unit in the last place of 2^14 is the spacing of E4M3's subnormal numbers.
  const uint32_t code = magnitude < 0x1p-6F
                            ? std::bit_cast<uint32_t>(magnitude + 0x1p14F) - std::bit_cast<uint32_t>(0x1p14F)
                            : ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  return static_cast<uint8_t>(code | (std::signbit(value) ? 0x80 : 0));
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
    const int output = band.first_output + row;
    T* panel = matrix.panel<T>(output / kPanelWidth);
    const float* values = band.values[row];
    for (int input = first; input < end; ++input) {
      panel[panel_index<T>(input, output % kPanelWidth)] = encode(values[input]);
    }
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
    switch (matrix.format) {
      case WeightFormat::kFloat32:
        pack_block<float>(band, first, end, matrix, std::identity());
        break;
      case WeightFormat::kBFloat16:
        pack_block<hwy::bfloat16_t>(band, first, end, matrix, [](float value) { return hwy::BF16FromF32(value); });
        break;
      case WeightFormat::kFp8Block: {
        const float scale = block_scale(band, first, end);
        matrix.scales[band.first_output / kScaleBlock * matrix.scale_columns() + first / kScaleBlock] = scale;
        pack_block<uint8_t>(band, first, end, matrix, [scale](float value) { return to_e4m3(value / scale); });
      }
    }
  }
}

void release_source(const Weight& weight, Slice slice) {
  if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
    stored->for_each_piece(int64_t{slice.first_row} * weight.cols, int64_t{slice.rows} * weight.cols, release_mapped);
  }
}

}  // namespace

const Matrix* WeightStore::add(const Weight& weight, Slice slice) {
  const Matrix matrix{.outputs = slice.transposed ? weight.cols : slice.rows,
                      .inputs = slice.transposed ? slice.rows : weight.cols,
                      .format = weight.format};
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
    matrix.scales = reinterpret_cast<float*>(matrix.values + value_bytes(matrix));
    pool.run(ceil_div(matrix.outputs, kScaleBlock), [&](int band, int thread) {
      pack_band(read_band(*entry.weight, entry.slice, matrix, band, buffers[thread]), matrix);
    });
    if (from_mapped_files) release_source(*entry.weight, entry.slice);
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

}  // namespace headrace::cpu
