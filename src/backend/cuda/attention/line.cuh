// A block's share of the line of strands that split.h describes.
#pragma once

#include <algorithm>

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/attention/split.h"

namespace headrace::cuda::attention {

inline constexpr int kDecodeKeys = 64;  // In a tile. Tiles start at multiples of it, so each lies in one page.

// Which keys the tokens of a batch see.
struct Sight {
  static constexpr int kUnbounded = 1 << 30;

  Batch batch;
  bool chunked;
  int behind;  // A token sees the positions that are less far behind its own, and less far ahead.
  int ahead;

  Sight(const Batch& batch, bool chunked, const AttentionMask& mask)
      : batch(batch),
        chunked(chunked),
        behind(mask.window > 0 ? std::min(mask.window, int{kUnbounded}) : kUnbounded),
        ahead(mask.causal ? 1 : behind) {}

  __device__ DeviceRow row_at(int row) const { return as_cached(batch.rows.rows[row], chunked); }
  __device__ int first_key(int position) const { return max(position - behind + 1, 0); }
  __device__ int first_tile(const DeviceRow& row) const { return first_key(row.position) / kDecodeKeys; }

  __device__ int tiles(const DeviceRow& row) const {
    return row.token_count > 0 ? ceil_div(key_count(row), kDecodeKeys) - first_tile(row) : 0;
  }

  // What any token sees of a tile, in a row that starts at `position` and ends before `end`.
  __device__ KeyRange in_tile(int tile, int position, int end) const {
    const int first = max(tile * kDecodeKeys, first_key(position));
    return {first, min((tile + 1) * kDecodeKeys, end) - first};
  }
};

// Consecutive tiles of keys, for one tile of queries.
struct Part {
  DeviceRow row;
  int kv_head;
  int query_tile;
  int first_tile;
  int tiles;
  Parts parts;  // Of the tile's first query, if this is its first part. Otherwise their count is 0.
};

// A whole warp calls each function.
class Line {
 public:
  __device__ Line(const Sight& sight, const Split& split) : sight_(sight), split_(split) {
    const int rows = sight.batch.rows.count;
    if (split.query_tiles(sight.batch.rows.max_row_tokens) > 1) team_ = SmallDivisor(choose_team());
    const int teams = team_.quotient(split.blocks);
    const unsigned all_tiles = sum_over_rows(rows, [&](int row) { return strands(row) * tiles(row); });
    share_ = SmallDivisor(max(static_cast<int>(ceil_div<unsigned>(all_tiles, teams)), 1));
    const auto shares = [&](int row) { return strands(row) * share_.ceiling(tiles(row)); };
    pads_ = share_.value() > 1 && sum_over_rows(rows, shares) <= teams;
  }

  // Calls visit(part) for each of this block's parts.
  template <typename Visit>
  __device__ void for_each_part(const Visit& visit) const {
    const int rows = sight_.batch.rows.count;
    const int block = static_cast<int>(blockIdx.x);
    const int share = share_.value();
    const SmallDivisor kv_heads(split_.kv_heads);
    for (int done = 0; done < share;) {
      const Place place =
          locate(rows, team_.quotient(block) * share + done, [&](int row) { return strands(row) * length(row); });
      if (place.row == rows) return;
      const DeviceRow row = sight_.row_at(place.row);
      const int strand = static_cast<int>(static_cast<unsigned>(place.offset) / length(place.row));
      const int skipped = place.offset - strand * length(place.row);
      const int left = tiles(place.row) - skipped;
      const int taken = min(left, share - done);
      const int query_tile = kv_heads.quotient(strand) * team_.value() + team_.remainder(block);
      const Parts parts{split_.block_result(block), static_cast<int16_t>(team_.value() * Split::kTileQueries),
                        static_cast<int16_t>(skipped == 0 ? 1 + share_.ceiling(left - taken) : 0)};
      if (query_tile < split_.query_tiles(row.token_count)) {
        visit(Part{row, kv_heads.remainder(strand), query_tile, sight_.first_tile(row) + skipped, taken, parts});
      }
      done += pads_ ? share : taken;
    }
  }

 private:
  static constexpr int kLargestTeam = 16;

  __device__ int tiles(int row) const { return sight_.tiles(sight_.row_at(row)); }
  __device__ int query_tiles(int row) const { return split_.query_tiles(sight_.row_at(row).token_count); }
  __device__ int strands(int row) const { return split_.kv_heads * team_.ceiling(query_tiles(row)); }
  __device__ int length(int row) const { return pads_ ? share_.ceiling(tiles(row)) * share_.value() : tiles(row); }

  // The size that leaves the fewest blocks idle on a typical row, with a penalty for reading its keys again and again.
  // Each lane tries one.
  __device__ int choose_team() const {
    const int rows = sight_.batch.rows.count;
    const int keys = max(sum_over_rows(rows, [&](int row) { return tiles(row); }), 1);
    const int work = sum_over_rows(rows, [&](int row) { return tiles(row) * query_tiles(row); });
    const int typical = max(__float2int_rn(__fdividef(work, keys)), 1);
    const SmallDivisor team(min(lane_index() + 1, min(kLargestTeam, split_.blocks)));
    const float time =
        __fdividef(team.ceiling(typical) * (1 + __fdividef(0.25F, team.value())), team.quotient(split_.blocks));
    const unsigned least = __reduce_min_sync(kAllLanes, __float_as_uint(time));
    return __ffs(__ballot_sync(kAllLanes, __float_as_uint(time) == least));
  }

  const Sight& sight_;
  const Split& split_;
  SmallDivisor team_;
  SmallDivisor share_;  // Of a team, in tiles.
  bool pads_;
};

}  // namespace headrace::cuda::attention
