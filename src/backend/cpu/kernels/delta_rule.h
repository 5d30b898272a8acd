#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "backend/cpu/kernels/types.h"
#include "core/dtype.h"

namespace headrace::cpu {

// The small weights of a DeltaRule block. Arrays of three are in the order query, key, value.
struct DeltaRuleWeights {
  int heads = 0;
  DType dtype{};                              // Of the convolution's window.
  std::array<std::vector<float>, 3> filters;  // [tap][channel]
  std::vector<float> decay_bias, decay_log_rate, head_norm;
  float epsilon = 0;
};

// Consecutive tokens of one sequence, after their projections.
struct DeltaRuleRun {
  int tokens = 0;
  std::array<Rows, 3> inputs;
  Rows decay, beta, gate;
  Rows out;
  const std::byte* read_page = nullptr;  // Null for a zero state.
  std::byte* write_page = nullptr;
};

// Advances one head from the convolution to the gated norm. It reads and writes only that head's part of the pages.
// The head's state is kept as panels with keys as inputs, so that no sum crosses the lanes of a vector.
void advance_head(const DeltaRuleWeights& weights, const DeltaRuleRun& run, int head);

}  // namespace headrace::cpu
