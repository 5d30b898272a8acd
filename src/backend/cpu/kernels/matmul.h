#pragma once

#include <cstddef>

#include "backend/cpu/kernels/types.h"
#include "blocks/weights.h"

namespace headrace::cpu {

// A weight matrix as strips, one after another, padded with zeros to whole panels and an even depth. A product with few
// tokens thus reads memory in several streams, which a core does faster than in one. A strip of FP8 codes is
// [input][output], and one of 4-bit codes has a byte for each [pair of inputs][output].
struct Matrix {
  int outputs = 0;
  int inputs = 0;
  WeightFormat format = WeightFormat::kFloat32;
  DType activations = DType::kBFloat16;  // With kFloat32, a packed format's product rounds no input.
  std::byte* values = nullptr;
  std::byte* scales = nullptr;

  int panels() const { return ceil_div(outputs, kPanelWidth); }
  int64_t strip_bytes() const { return code_bytes(format, int64_t{kStripWidth} * round_up(inputs, 2)); }
  int64_t panel_bytes() const { return kStrips * strip_bytes(); }

  // The strip that has the output, from an even input on.
  std::byte* strip_of(int output, int input = 0) const {
    return values + output / kStripWidth * strip_bytes() + code_bytes(format, int64_t{kStripWidth} * input);
  }

  // The scale of one weight. Channel and group scales of a panel's outputs are consecutive.
  float& block_scale(int output, int input) const {
    return reinterpret_cast<float*>(scales)[output / kScaleBlock * ceil_div(inputs, kScaleBlock) + input / kScaleBlock];
  }
  float& channel_scale(int output) const { return reinterpret_cast<float*>(scales)[output]; }
  template <typename T>
  T& group_scale(int output, int input) const {
    const int64_t group = int64_t{output / kPanelWidth} * (inputs / kScaleGroup) + input / kScaleGroup;
    return reinterpret_cast<T*>(scales)[group * kPanelWidth + output % kPanelWidth];
  }
};

// out[i] = matrix(in[i]) for each token i.
struct Product {
  const Matrix* matrix = nullptr;
  Rows in;
  Rows out;
  int tokens = 0;
  bool accumulates = false;     // Adds to `out`.
  const int* gather = nullptr;  // If set, token i reads in[gather[i]].
};

// Computes the outputs of the panels [first_panel, end_panel), for at most Workspace::kRows tokens.
void multiply(const Product& product, int first_panel, int end_panel, Workspace& workspace);

// Makes a strip of kStripWidth rows, each of so many words.
void interleave(Rows rows, int words, float* strip);

}  // namespace headrace::cpu
