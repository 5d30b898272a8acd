// How decoding divides the rows' contexts among blocks, and merges their results.
//
// A strand is one row's keys for up to 64 query heads that share them. All strands are laid end to end in tiles, and
// each block takes an equal share of that line, whatever the rows' lengths are. If there are blocks to spare, strands
// are padded to whole shares, so that no block changes strands. The blocks derive their shares from the
// rows' positions, so a graph needs no plan. The part of strand s in block b leaves its result in slot s + b.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::attention {

// The slots of one strand.
struct alignas(8) Parts {
  int first_slot;
  int count;
};

struct StrandHeads {
  int first = 0;
  int count = 0;
};

struct Split {
  static constexpr int kStrandHeads = 64;

  int heads = 0;
  int group = 0;       // Query heads that share their keys.
  int value_size = 0;  // A power of two.
  int blocks = 0;
  Parts* parts = nullptr;     // [rows][row_strands()], of live rows
  bf16* values = nullptr;     // [slot][slot_heads()][value_size], in the order of Flash::piece
  float* log_sums = nullptr;  // [slot][slot_heads()]

  static Split carve(Carver& carver, int heads, int kv_heads, int value_size, int rows, int blocks) {
    Split split{.heads = heads, .group = heads / kv_heads, .value_size = value_size, .blocks = blocks};
    const int64_t strands = int64_t{rows} * split.row_strands();
    const int64_t results = (strands + blocks) * split.slot_heads();
    split.parts = carver.take<Parts>(strands);
    split.values = carver.take<bf16>(results * value_size);
    split.log_sums = carver.take<float>(results);
    return split;
  }

  HEADRACE_PORTABLE int slot_heads() const { return group < kStrandHeads ? group : kStrandHeads; }
  HEADRACE_PORTABLE int group_strands() const { return ceil_div(group, kStrandHeads); }
  HEADRACE_PORTABLE int row_strands() const { return heads / group * group_strands(); }

  HEADRACE_PORTABLE StrandHeads heads_of(int strand_in_row) const {
    const int in_group = strand_in_row % group_strands() * kStrandHeads;
    return {strand_in_row / group_strands() * group + in_group, std::min(group - in_group, slot_heads())};
  }
};

// Merges the parts of each live row, in a fixed order, into [heads][value_size]. If `gates` has data, its
// sigmoid multiplies the result.
void merge_parts(const Split& split, const Rows& rows, PerToken<const bf16> gates, PerToken<bf16> out,
                 cudaStream_t stream);

}  // namespace headrace::cuda::attention
