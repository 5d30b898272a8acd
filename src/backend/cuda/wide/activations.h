// Activations in the form that a matrix's format multiplies, and the kernels that make them.
#pragma once

#include <cstddef>
#include <span>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {

// A row's scales are fetched 16 bytes at a time.
inline constexpr int kScalesPerFetch = 4;

enum class Encoding : uint8_t {
  kRounded,      // BF16.
  kQuantized,    // E4M3 with scales. Zeros pad a row to whole scale blocks.
  kInterleaved,  // BF16, with each scale block in the order of interleaved_channel().
};

HEADRACE_PORTABLE constexpr Encoding encoding_for(WeightFormat format) {
  if (format == WeightFormat::kBFloat16) return Encoding::kRounded;
  return is_fp8(format) ? Encoding::kQuantized : Encoding::kInterleaved;
}

// Of 128 columns of 4-bit weights, each of four threads widens 32 consecutive ones into wgmma's registers. This is the
// column that thereby lands in a given place. The activations follow it, so the weights stay as published.
HEADRACE_PORTABLE constexpr int interleaved_channel(int place) {
  const int word = place / 32;
  const int pair = place / 8 % 4;
  const int thread = place / 2 % 4;
  return 32 * thread + 8 * word + pair + place % 2 * 4;
}

struct ActivationsView {
  PerToken<const std::byte> values;
  PerToken<const float> scales;
};

struct Activations {
  PerToken<std::byte> values;
  PerToken<float> scales;

  static Activations carve(Carver& carver, Encoding encoding, int64_t rows, int width);

  ActivationsView view() const { return {values, scales}; }
};

// With a memory sector to itself, so that atomics on its neighbours do not queue behind it.
struct alignas(32) Counter {
  int value;
};

// The same rows, in each encoding that some product reads. Kernels skip those that are empty.
struct Encodings {
  Activations rounded;
  Activations quantized;
  Activations interleaved;

  // Carves the encoding that `reader` multiplies, unless it is here already.
  Activations add(Carver& carver, const Matrix& reader, int64_t rows);
};

// Also sets `cleared` to zero, which saves the kernels that count a launch.
void normalize(const Stream& in, const Encodings& out, std::span<Counter> cleared, const Context& context);

void clear(std::span<Counter> counters, const Context& context);

void encode(PerToken<const bf16> in, int width, const Encodings& out, const Context& context);

}  // namespace headrace::cuda::wide
