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
  int64_t first = 0;  // An index into Split::log_sums.
  int count = 0;
};

// Eight values of an attention over some of the keys.
struct Merged {
  Floats values;
  float log_sum = 0;  // Minus infinity over no keys.
};

struct Split {
  int heads = 0;
  int group = 0;  // Query heads that share their keys.
  int value_size = 0;
  int blocks = 0;
  bf16* values = nullptr;     // [slot][slot_heads()][value_size], normalised
  float* log_sums = nullptr;  // [slot][slot_heads()]

  static Split carve(Carver& carver, int heads, int kv_heads, int value_size, int rows) {
    Split split{.heads = heads, .group = heads / kv_heads, .value_size = value_size, .blocks = multiprocessor_count()};
    const int64_t results = (int64_t{rows} * split.row_strands() + split.blocks) * split.slot_heads();
    split.values = carver.take<bf16>(results * value_size);
    split.log_sums = carver.take<float>(results);
    return split;
  }

  HEADRACE_PORTABLE int slot_heads() const { return group < kWarpgroupRows ? group : kWarpgroupRows; }
  HEADRACE_PORTABLE int group_strands() const { return ceil_div(group, kWarpgroupRows); }
  HEADRACE_PORTABLE int row_strands() const { return heads / group * group_strands(); }

  __device__ static int strand_tiles(const DeviceRow& row) { return ceil_div(key_count(row), kDecodeKeys); }

  // The tiles of all rows before `end`, computed by each kLanes lanes.
  template <int kLanes = kWarpSize>
  __device__ int tiles_before(const Rows& rows, int end) const {
    return row_strands() * sum_over_rows<kLanes>(end, [&](int row) { return strand_tiles(rows.rows[row]); });
  }

  __device__ int share_of(int tiles) const { return max(ceil_div(tiles, blocks), 1); }

  // Whole warps call it, each kLanes lanes with the same row. A row that is dead or past the last has no parts.
  template <int kLanes>
  __device__ Parts parts_of(const Rows& rows, int row, int head) const {
    const int tiles = row < rows.count ? strand_tiles(rows.rows[row]) : 0;
    const int share = share_of(tiles_before<kLanes>(rows, rows.count));
    const int strand = head / group * group_strands() + head % group / kWarpgroupRows;
    const int start = tiles_before<kLanes>(rows, min(row, rows.count)) + strand * tiles;
    const int64_t slot = row * row_strands() + strand + start / share;
    const int count = tiles == 0 ? 0 : (start + tiles - 1) / share - start / share + 1;
    return {slot * slot_heads() + head % group % kWarpgroupRows, count};
  }

  // Merges the piece at `column` of parts `way`, `way + ways` and so on, in a fixed order.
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
    return {merged, largest + __log2f(sum)};
  }
};

}  // namespace headrace::cuda::attention
