// The warps that choose a block's tiles and load their operands.
#pragma once

#include "backend/cuda/wide/channels.cuh"
#include "backend/cuda/wide/pipeline.cuh"

namespace headrace::cuda::wide {

__device__ inline void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Copies the 16 bytes at from + row * row_bytes, unless the row is negative. The address is formed in here so that the
// compiler does not keep one for every row in registers.
__device__ inline void copy_from_row_async(void* to, const void* from, int row, uint32_t row_bytes) {
  asm volatile(
      "{.reg .pred exists; .reg .u64 source;\n"
      "setp.ge.s32 exists, %2, 0;\n"
      "mad.wide.u32 source, %2, %3, %1;\n"
      "@exists cp.async.cg.shared.global [%0], [source], 16;}" ::"r"(shared_address(to)),
      "l"(from), "r"(row), "r"(row_bytes)
      : "memory");
}

// Counts as one arrival, once this thread's copies so far have landed.
__device__ inline void arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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
      : args_(args), channel_tiles_(ceil_div(args.product.output_width, int{C::kChannels})) {}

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
      tokens_ = product.grouping.exists() ? product.grouping.lists.sizes[group].value : live_count(args_.tokens);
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
    const int band_start = index / (kBand * channel_tiles_) * kBand;
    const int band_size = min(kBand, ceil_div(tokens, int{C::kTokens}) - band_start);
    const int in_band = index - band_start * channel_tiles_;
    const int first_token = (band_start + in_band % band_size) * C::kTokens;
    return {{.tokens = min(C::kTokens, tokens - first_token),
             .group = group,
             .first_channel = in_band / band_size * C::kChannels,
             .shares_weights = tokens > C::kTokens},
            first_token};
  }

  const ProductArgs& args_;
  int channel_tiles_;
  int first_group_ = -kWarpSize;
  int tokens_ = 0;  // Of this lane's group.
  int end_ = 0;     // The number of the first tile after this lane's group.
};

// Experts' tiles differ in cost, so blocks claim them one by one. With fixed turns they would drift apart, and tiles
// that share weights would each fetch them from memory.
__device__ inline int next_tile_index(const Grouping& grouping, int index) {
  if (grouping.exists()) {
    if (lane_index() == 0) index = atomicAdd(&grouping.claimed_tiles->value, 1);
    index = __shfl_sync(kAllLanes, index, 0);
  }
  return index + static_cast<int>(gridDim.x);
}

// Without a grouping, the tiles depend on no earlier kernel, and so the weights start to load before those end.
template <typename C>
__device__ inline void schedule_tiles(const ProductArgs& args, Pipeline<C>& pipeline) {
  const Grouping& grouping = args.product.grouping;
  if (grouping.exists()) wait_for_earlier_kernels();

  TileFinder<C> finder(args);
  RingCursor<1> cursor;
  for (int index = static_cast<int>(blockIdx.x);; index = next_tile_index(grouping, index)) {
    const auto [tile, first_token] = finder.find(index);
    int rows[C::kTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      const int token = i * kWarpSize + lane_index();
      rows[i] = token < tile.tokens ? first_token + token : -1;
      if (grouping.exists() && rows[i] >= 0)
        rows[i] = grouping.lists.rows[tile.group * grouping.lists.capacity + rows[i]];
    }
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      pipeline.output_rows[i * kWarpSize + lane_index()] = rows[i];
      pipeline.input_rows[i * kWarpSize + lane_index()] = rows[i] < 0 ? -1 : rows[i] / grouping.rows_per_input;
    }
    if (lane_index() == 0) pipeline.tile = tile;
    pipeline.tile_full.arrive();
    if (tile.tokens == 0) return;
    cursor.advance();
    cursor.wait_empty(&pipeline.tile_empty);
  }
}

template <typename C>
__device__ inline void load_weights(const ProductArgs& args, Pipeline<C>& pipeline) {
  const Matrix& matrix = args.product.matrix;
  const int part_stride = C::kEpilogue == Epilogue::kGate ? matrix.rows / 2 : C::kPartRows;
  RingCursor<C::kStages> cursor;

  const auto load_tile = [&](const Tile& tile) {
    const int first_row = tile.group * matrix.rows + tile.first_channel;
    const CachePolicy policy = tile.shares_weights ? CachePolicy::kNormal : CachePolicy::kEvictFirst;
    // Lane p fetches the scales of part p. The last part may lie past the matrix, and then its results are dropped.
    const int scale_row = min(first_row + lane_index() * part_stride, matrix.groups * matrix.rows - 1) / kScaleBlock;

#pragma unroll 1
    for (int step = 0; step < args.steps; ++step, cursor.advance()) {
      Mbarrier& full = pipeline.full[cursor.slot];
      cursor.wait_empty(pipeline.empty);
      if (elect_one()) {
        full.arrive_expecting(C::kRows * kStepBytes);
#pragma unroll
        for (int part = 0; part < C::kParts; ++part) {
          tma_load(pipeline.weights[cursor.slot] + part * C::kPartRows * kStepBytes, args.weights, full,
                   int2{step * kStepBytes, first_row + part * part_stride}, policy);
        }
      }
      if (C::kScaled && lane_index() < C::kParts) {
        copy_word_async(&pipeline.weight_scales[cursor.slot][lane_index()],
                        matrix.scales + scale_row * args.steps + step);
        arrive_after_copies(full);
      }
      __syncwarp();
    }
  };
  pipeline.for_each_tile([] {}, load_tile);
  wait_for_copies();
}

// Gathers the tile's rows, which TMA cannot do. The stage's other rows keep stale bytes that reach no output.
template <typename C>
__device__ inline void load_tokens(const ProductArgs& args, Pipeline<C>& pipeline, int loader) {
  constexpr int kChunkBytes = 16;
  constexpr int kLoadersPerRow = kStepBytes / kChunkBytes;
  constexpr int kRowsAtOnce = kTokenLoaders / kLoadersPerRow;
  const ActivationsView& input = args.product.input;
  const int first_token = loader / kLoadersPerRow;
  const int column = loader % kLoadersPerRow * kChunkBytes;

  int rows[C::kTokens / kRowsAtOnce];
  int scale_rows[C::kTokens / kTokenLoaders];
  const auto copy_rows = [&] {
#pragma unroll
    for (int i = 0; i < C::kTokens / kRowsAtOnce; ++i) rows[i] = pipeline.input_rows[first_token + i * kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < C::kTokens / kTokenLoaders; ++i)
      scale_rows[i] = pipeline.input_rows[loader + i * kTokenLoaders];
  };

  RingCursor<C::kStages> cursor;
  const auto load_tile = [&](const Tile& /*tile*/) {
#pragma unroll 1
    for (int step = 0; step < args.steps; ++step, cursor.advance()) {
      cursor.wait_empty(pipeline.empty);
      std::byte* const to = pipeline.tokens[cursor.slot] + swizzled_offset(first_token, column);
#pragma unroll
      for (int i = 0; i < C::kTokens / kRowsAtOnce; ++i) {
        copy_from_row_async(to + i * kRowsAtOnce * kStepBytes, input.values.data + step * kStepBytes + column, rows[i],
                            input.values.stride);
      }
      if (C::kScaled && step % kScalesPerFetch == 0) {
#pragma unroll
        for (int i = 0; i < C::kTokens / kTokenLoaders; ++i) {
          copy_from_row_async(&pipeline.token_scales[cursor.slot][loader + i * kTokenLoaders], input.scales.data + step,
                              scale_rows[i], input.scales.stride * sizeof(float));
        }
      }
      arrive_after_copies(pipeline.full[cursor.slot]);
    }
  };
  wait_for_earlier_kernels();
  pipeline.for_each_tile(copy_rows, load_tile);
  wait_for_copies();
}

}  // namespace headrace::cuda::wide
