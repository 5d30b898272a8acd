#pragma once

#include <cuda_runtime_api.h>

#include "blocks/weights.h"

namespace headrace::cuda {

// Brings some rows of a weight into a resident Matrix. They start at a multiple of kScaleBlock.
struct Conversion {
  int rows = 0;
  int cols = 0;

  const void* stored = nullptr;  // On the device. Without it, the values are `random`.
  DType stored_dtype = DType::kBFloat16;
  RandomValues random{};
  WeightSlice random_slice;  // Where these rows lie among the random values.

  WeightFormat format = WeightFormat::kBFloat16;
  void* data = nullptr;
  float* scales = nullptr;
};

void convert(const Conversion& conversion, cudaStream_t stream);

}  // namespace headrace::cuda
