// Activations in the form that a matrix's format multiplies, and the kernels that make them.
#pragma once

#include <cstddef>
#include <span>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {

// A row's scales are fetched 16 bytes at a time.
inline constexpr int kScalesPerFetch = 4;

// Rows of BF16 without scales, or of E4M3 that zeros pad to whole scale blocks.
struct ActivationsView {
  PerToken<const std::byte> values;
  PerToken<const float> scales;
};

struct Activations {
  PerToken<std::byte> values;
  PerToken<float> scales;

  static Activations carve(Carver& carver, WeightFormat format, int64_t rows, int width);

  ActivationsView view() const { return {values, scales}; }
};

// With a memory sector to itself, so that atomics on its neighbours do not queue behind it.
struct alignas(32) Counter {
  int value;
};

// Those that are empty are skipped.
struct NormOutputs {
  Activations rounded;    // BF16
  Activations quantized;  // FP8
};

// Also sets `cleared` to zero, which saves the kernels that count a launch.
void normalize(const Stream& in, const NormOutputs& out, std::span<Counter> cleared, const Context& context);

void quantize(PerToken<const bf16> in, int width, const Activations& out, const Context& context);

}  // namespace headrace::cuda::wide
