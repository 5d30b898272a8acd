// The data that kernels share. A kernel runs on one thread, with the widest vectors that the processor has.
#pragma once

#include <cstdint>

namespace headrace::cpu {

// Every product multiplies by panels: the weights of kPanelWidth outputs, laid out so that a vector holds one 32-bit
// word for each of several outputs. A word is one fp32 weight, or the BF16 weights of two consecutive inputs.
// Each output is then summed in one order, whatever else is in the batch.
inline constexpr int kPanelWidth = 64;

// A panel's outputs are read in strips, whose words for one input fill a cache line.
inline constexpr int kStripWidth = 16;
inline constexpr int kStrips = kPanelWidth / kStripWidth;

// Where a panel or a strip with `width` outputs side by side keeps the weight of an input and an output.
template <typename T>
constexpr int panel_index(int input, int output, int width = kPanelWidth) {
  constexpr int kGroup = sizeof(T) == 2 ? 2 : 1;
  return (input / kGroup * width + output) * kGroup + input % kGroup;
}

// Activations, one row for each token. Rows have room for a whole number of panels; the excess is never used.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

// One thread's scratch, sized to stay in its second-level cache.
struct alignas(64) Workspace {
  static constexpr int kRows = 192;         // Tokens or queries in one call of a kernel.
  static constexpr int kDepth = 1024;       // Inputs that are summed at a time.
  static constexpr int kMaxHeadSize = 512;  // Of attention's values.

  float operands[kRows * (kDepth + 32)];
  float panel[kPanelWidth * kMaxHeadSize];
  float scales[kPanelWidth];
  float sums[kRows * kMaxHeadSize];
  float scores[kRows * kPanelWidth];
};

}  // namespace headrace::cpu
