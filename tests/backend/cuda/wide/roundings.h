// Values as the kernels round them.
//
// FP8 values are up to an eighth apart. So an error far below any tolerance, such as that of the tensor cores' short
// sums, tips a few values the other way, and then no reference can say what follows. It therefore takes each value that
// is about to be rounded from the kernels, checks it, and goes on from there.
#pragma once

#include <cuda_fp8.h>

#include <vector>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::wide::reference {

using Vector = std::vector<float>;

// One row, in whole scale blocks.
struct Quantized {
  std::vector<__nv_fp8_e4m3> codes;
  Vector scales;

  static Quantized of(Vector values);

  Vector values() const;

  // The values nearest to `exact` that round to these.
  Vector nearest_to(Vector exact) const;
};

Vector normalized_by_kernel(const Norm& norm, const Vector& input);

// Of a BF16 matrix, in BF16.
Vector multiplied_by_kernel(const Matrix& matrix, const Vector& input);

Quantized gated_by_kernel(const Mlp& mlp, const Quantized& input, int group, float input_factor);

}  // namespace headrace::cuda::wide::reference
