// How decoding divides the rows' contexts among blocks, and merges their results.
//
// A strand is one row's keys for up to 64 query heads that share them. All strands are laid end to end in tiles, and
// each block takes an equal share of that line, whatever the rows' lengths are. Every kernel derives the division from
// the rows' positions, so a graph needs no plan. The part of strand s in block b leaves its result in slot s + b.
#pragma once

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda::attention {

inline constexpr int kDecodeKeys = 64;  // In a tile.

// The partial results of one query head of one row.
struct Parts {
  int first;  // An index into Split::log_sums.
  int count;
};

// A piece of an attention over some of the keys.
struct Merged {
  uint4 piece;
  float log_sum;  // Minus infinity over no keys.
};

struct Split {
  int heads = 0;
  int group = 0;  // Query heads that share their keys.
  int value_size = 0;
  int blocks = 0;
  bf16* values = nullptr;     // [slot][slot_heads()][value_size], in the order of Flash::for_each_piece
  float* log_sums = nullptr;  // [slot][slot_heads()]

  static Split carve(Carver& carver, int heads, int kv_heads, int value_size, int rows, int blocks) {
    Split split{.heads = heads, .group = heads / kv_heads, .value_size = value_size, .blocks = blocks};
    const int64_t results = (int64_t{rows} * split.row_strands() + split.blocks) * split.slot_heads();
    split.values = carver.take<bf16>(results * value_size);
    split.log_sums = carver.take<float>(results);
    return split;
  }

  HEADRACE_PORTABLE int slot_heads() const { return group < kWarpgroupRows ? group : kWarpgroupRows; }
  HEADRACE_PORTABLE int group_strands() const { return ceil_div(group, kWarpgroupRows); }
  HEADRACE_PORTABLE int row_strands() const { return heads / group * group_strands(); }

  __device__ static int strand_tiles(const DeviceRow& row) { return ceil_div(key_count(row), kDecodeKeys); }

  __device__ int row_tiles(const Rows& rows, int row) const { return row_strands() * strand_tiles(rows.rows[row]); }

  // The tiles of all rows before `end`. A whole warp calls it with the same arguments.
  __device__ int tiles_before(const Rows& rows, int end) const {
    return sum_over_rows(end, [&](int row) { return row_tiles(rows, row); });
  }

  __device__ int share_of(int all_tiles) const { return max(ceil_div(all_tiles, blocks), 1); }

  // For a row that starts at `first_tile` of the line. A dead row has no parts.
  __device__ Parts parts_of(const Rows& rows, int row, int head, int first_tile, int share) const {
    const int tiles = strand_tiles(rows.rows[row]);
    const int strand = head / group * group_strands() + head % group / kWarpgroupRows;
    const int start = first_tile + strand * tiles;
    const int slot = row * row_strands() + strand + start / share;
    const int count = tiles == 0 ? 0 : (start + tiles - 1) / share - start / share + 1;
    return {slot * slot_heads() + head % group % kWarpgroupRows, count};
  }

  // Merges the piece at `column` of parts `way`, `way + ways` and so on, in a fixed order. Whole warps call
  // it, and each four lanes take four neighbouring pieces of the same parts.
  __device__ Merged merge(const Parts& parts, int column, int way = 0, int ways = 1) const {
    constexpr int kInFlight = 5;
    Floats merged;
    float largest = kLowestScore;
    float sum = 0;
    for (int first = way; first < parts.count; first += kInFlight * ways) {
      uint4 pieces[kInFlight];
      float logs[kInFlight];
      const float previous = largest;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + i * ways;
        const int64_t index = parts.first + part * slot_heads();
        pieces[i] = part < parts.count ? load_piece(values + index * value_size + column) : uint4{};
        logs[i] = part < parts.count ? log_sums[index] : -INFINITY;
        largest = fmaxf(largest, logs[i]);
      }
      const float decay = power_of_two(previous - largest);
      merged.scale(decay);
      sum *= decay;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = power_of_two(logs[i] - largest);
        const Floats piece = Floats::of(pieces[i]);
        sum += weight;
#pragma unroll
        for (int j = 0; j < kPieceValues; ++j) merged.values[j] += weight * piece.values[j];
      }
    }
    if (sum != 0) merged.scale(__fdividef(1, sum));
    return {transpose_in_quad(merged.rounded()), largest + __log2f(sum)};
  }
};

}  // namespace headrace::cuda::attention
