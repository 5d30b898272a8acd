// The short causal convolution in front of a delta rule.
#pragma once

#include <cstddef>

#include "backend/cpu/kernels/types.h"
#include "core/dtype.h"

namespace headrace::cpu {

// One head's queries, keys or values, for consecutive tokens of one sequence. The windows are those of
// delta_rule/page.h, from the head's first channel on.
struct Convolution {
  Rows values;
  int tokens = 0;
  int position = 0;               // Of the first token.
  const float* filter = nullptr;  // [tap][channels]
  int channels = 0;               // Of all heads.
  DType window_type{};
  const std::byte* read_window = nullptr;  // Null at the start of a sequence.
  std::byte* write_window = nullptr;
};

// Replaces `values` by the SiLU of their convolution. Every input is rounded to the window's type first, so that the
// result does not depend on where a chunk ends.
void convolve(const Convolution& convolution);

}  // namespace headrace::cpu
