#pragma once

#include <cstddef>

#include "backend/cpu/kernels/types.h"
#include "blocks/weights.h"

namespace headrace::cpu {

// A weight matrix as panels, one after another, padded with zeros to whole panels and an even depth.
struct Matrix {
  int outputs = 0;
  int inputs = 0;
  WeightFormat format = WeightFormat::kFloat32;
  std::byte* values = nullptr;
  float* scales = nullptr;  // For kFp8Block: [ceil(outputs / kScaleBlock)][scale_columns()]

  int panels() const { return ceil_div(outputs, kPanelWidth); }
  int depth() const { return round_up(inputs, 2); }
  int scale_columns() const { return ceil_div(inputs, kScaleBlock); }

  template <typename T>
  T* panel(int index) const {
    return reinterpret_cast<T*>(values) + int64_t{index} * kPanelWidth * depth();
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

}  // namespace headrace::cpu
