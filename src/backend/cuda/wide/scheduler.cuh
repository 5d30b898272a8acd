// The warp that chooses a block's tiles, and keeps the counts through which overlapping products wait for each other.
#pragma once

#include "backend/cuda/wide/channels.cuh"
#include "backend/cuda/wide/pipeline.cuh"

namespace headrace::cuda::wide {

// Numbers the tiles, group after group, and finds them for a warp that asks in rising order. It looks at 32 groups at a
// time, one in each lane.
template <typename C>
class TileFinder {
 public:
  struct Found {
    Tile tile;
    int first_token;  // In the group's list.
  };

  __device__ explicit TileFinder(const ProductArgs& args)
      : args_(args), channel_tiles_(ceil_div(args.product.output_width, int{C::kChannels}) * args.product.splits) {}

  __device__ Found find(int index) {
    for (int known = __shfl_sync(kAllLanes, end_, kWarpSize - 1); index >= known;
         known = __shfl_sync(kAllLanes, end_, kWarpSize - 1)) {
      first_group_ += kWarpSize;
      if (first_group_ >= args_.product.matrix.groups) return {};
      look_at_groups(known);
    }
    const int owner = __popc(__ballot_sync(kAllLanes, end_ <= index));
    const int tokens = __shfl_sync(kAllLanes, tokens_, owner);
    return find_in_group(first_group_ + owner, tokens,
                         index - __shfl_sync(kAllLanes, end_, owner) + tile_count(tokens));
  }

 private:
  // Tiles go down a band of this many token tiles before they move to the next channels, so that those that run at the
  // same time find both operands in the L2 cache.
  static constexpr int kBand = 16;

  __device__ int tile_count(int tokens) const { return ceil_div(tokens, int{C::kTokens}) * channel_tiles_; }

  __device__ void look_at_groups(int earlier_tiles) {
    const Product& product = args_.product;
    const int group = first_group_ + lane_index();
    tokens_ = 0;
    if (group < product.matrix.groups) {
      tokens_ =
          product.grouping.exists() ? __ldcg(&product.grouping.lists.sizes[group].value) : live_count(args_.tokens);
    }
    end_ = tile_count(tokens_);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, end_, distance);
      if (lane_index() >= distance) end_ += below;
    }
    end_ += earlier_tiles;
  }

  __device__ Found find_in_group(int group, int tokens, int index) const {
    const int token_tiles = ceil_div(tokens, int{C::kTokens});
    const int band_start = index / (kBand * channel_tiles_) * kBand;
    const int band_size = min(kBand, token_tiles - band_start);
    const int in_band = index - band_start * channel_tiles_;
    // The band's full tiles come two by two, for pairs of blocks. What is left goes with that of the next channels.
    const int paired = min(band_size, (tokens + C::kTokens / 2 - 1) / C::kTokens - band_start) / 2 * 2;
    const int first_channel_tile = in_band / (2 * band_size) * 2;
    const int channel_tiles = min(2, channel_tiles_ - first_channel_tile);
    const int place = in_band - first_channel_tile * band_size;
    const bool is_paired = place < channel_tiles * paired;
    const int channel_tile = first_channel_tile + (is_paired ? place / paired : place % channel_tiles);
    const int token_tile = band_start + (is_paired ? place % paired : place / channel_tiles);
    // Widening costs as much for few tokens as for many, and only the products of many hide it.
    const int tile_tokens = C::kNibbles ? round_up(ceil_div(tokens, token_tiles), int{kNibbleTokens}) : C::kTokens;
    const int first_token = token_tile * tile_tokens;
    return {{.tokens = min(tile_tokens, tokens - first_token),
             .group_tokens = tokens,
             .group = group,
             .first_channel = channel_tile / args_.product.splits * C::kChannels,
             .split = channel_tile % args_.product.splits,
             .is_shared = is_paired && args_.is_paired},
            first_token};
  }

  const ProductArgs& args_;
  int channel_tiles_;
  int first_group_ = -kWarpSize;
  int tokens_ = 0;  // Of this lane's group.
  int end_ = 0;     // The number of the first tile after this lane's group.
};

// Neither this nor load_weights() waits for earlier kernels, so the weights start to load before those end.
template <typename C>
class Scheduler {
 public:
  __device__ Scheduler(const ProductArgs& args, Pipeline<C>& pipeline)
      : args_(args), overlap_(args.product.overlap), pipeline_(pipeline) {}

  __device__ void run() {
    TileFinder<C> finder(args_);
    int index = args_.blocks.first + static_cast<int>(blockIdx.x);
    if (index >= args_.blocks.assigned) index = next_index(index);
    for (;; index = next_index(index)) {
      const auto [tile, first_token] = finder.find(index);
      announce(tile, first_token);
      if (tile.tokens == 0) break;
      if (args_.steps > kLeadSteps) pipeline_.tile_wanted.wait(cursor_.lap ^ 1);
    }
    cursor_.wait_empty(&pipeline_.tile_empty);
    count_finished({});
    if (blockIdx.x == gridDim.x - 1) wait_for_earlier_kernels();
  }

 private:
  // Outputs are counted in runs of this many channels, which divides every tile's.
  static constexpr int kCountedChannels = 16;

  __device__ int next_index(int index) { return (overlap_.exists() ? claim_tile() : index) + args_.blocks.assigned; }

  __device__ int claim_tile() {
    const bool is_paired = C::kMayPair && args_.is_paired;
    const bool is_second = is_paired && place_in_pair() == 1;
    int claimed = 0;
    if (lane_index() == 0 && !is_second)
      claimed = atomicAdd(&overlap_.claimed_tiles->value, is_paired ? kPairBlocks : 1);
    claimed = __shfl_sync(kAllLanes, claimed, 0);
    if (!is_paired) return claimed;
    const int others = pipeline_.schedulers.exchange(claimed, meetings_++);
    return is_second ? others + 1 : claimed;
  }

  __device__ int row_in_list(const Tile& tile, int place) const {
    const Grouping& grouping = args_.product.grouping;
    if (!grouping.exists()) return place * args_.product.splits + tile.split;
    return __ldcg(&grouping.lists.rows[tile.group * grouping.lists.capacity + place]);
  }

  __device__ void announce(const Tile& tile, int first_token) {
    int rows[C::kTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      const int token = i * kWarpSize + lane_index();
      rows[i] = token < tile.tokens ? row_in_list(tile, first_token + token) : -1;
    }
    bool is_ready = has_input(tile);

    cursor_.wait_empty(&pipeline_.tile_empty);
    cursor_.advance();
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      pipeline_.input_rows[i * kWarpSize + lane_index()] = max(rows[i], 0) / args_.product.grouping.rows_per_input;
      pipeline_.output_rows[i * kWarpSize + lane_index()] = rows[i];
    }
    if (lane_index() == 0) pipeline_.tile = tile;
    pipeline_.tile_full.arrive();

    while (!is_ready) is_ready = has_input(tile);
    pipeline_.input_written.arrive();
    count_finished(tile);
  }

  __device__ bool has_input(const Tile& tile) const {
    if (overlap_.awaited == nullptr || tile.tokens == 0) return true;
    int written = 0;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(written)
                 : "l"(&overlap_.awaited[tile.group].value)
                 : "memory");
    return written == tile.group_tokens * (round_up(args_.product.matrix.cols, int{kScaleBlock}) / kCountedChannels);
  }

  // When the consumers have taken the last tile, they have written the one before it.
  __device__ void count_finished(const Tile& next) {
    if (finished_.outputs > 0 && overlap_.written != nullptr && lane_index() == 0) {
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&overlap_.written[finished_.group].value),
                   "r"(finished_.outputs)
                   : "memory");
    }
    finished_ = last_;
    last_ = {next.group, next.tokens * (C::kChannels / kCountedChannels)};
  }

  const ProductArgs& args_;
  const Overlap& overlap_;
  Pipeline<C>& pipeline_;
  RingCursor<1> cursor_;
  uint32_t meetings_ = 0;

  struct {
    int group = 0;
    int outputs = 0;
  } last_, finished_;
};

}  // namespace headrace::cuda::wide
