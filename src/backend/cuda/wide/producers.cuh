// The warps that choose a block's tiles and load their operands.
#pragma once

#include "backend/cuda/wide/channels.cuh"
#include "backend/cuda/wide/pipeline.cuh"

namespace headrace::cuda::wide {

// Copies 16 bytes if index < count. Given a plain `if`, the compiler keeps every copy's condition and spills registers.
__device__ inline void copy_chunk_async(void* to, const void* from, int index, int count) {
  asm volatile(
      "{.reg .pred wanted; setp.lt.s32 wanted, %2, %3;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(shared_address(to)),
      "l"(from), "r"(index), "r"(count)
      : "memory");
}

// Counts as one arrival, once this thread's copies so far have landed.
__device__ inline void arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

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
    const int band_start = index / (kBand * channel_tiles_) * kBand;
    const int band_size = min(kBand, ceil_div(tokens, int{C::kTokens}) - band_start);
    const int in_band = index - band_start * channel_tiles_;
    const int first_token = (band_start + in_band % band_size) * C::kTokens;
    return {{.tokens = min(C::kTokens, tokens - first_token),
             .group = group,
             .first_channel = in_band / band_size * C::kChannels},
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

__device__ inline int row_in_list(const Grouping& grouping, int group, int place) {
  return grouping.exists() ? __ldcg(&grouping.lists.rows[group * grouping.lists.capacity + place]) : place;
}

// Neither this nor load_weights() waits for earlier kernels, so the weights start to load before those end.
template <typename C>
__device__ inline void schedule_tiles(const ProductArgs& args, Pipeline<C>& pipeline) {
  const Grouping& grouping = args.product.grouping;
  TileFinder<C> finder(args);
  RingCursor<1> cursor;
  for (int index = static_cast<int>(blockIdx.x);; index = next_tile_index(grouping, index), cursor.advance()) {
    const auto [tile, first_token] = finder.find(index);
    int rows[C::kTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      const int token = i * kWarpSize + lane_index();
      rows[i] = token < tile.tokens ? row_in_list(grouping, tile.group, first_token + token) : -1;
    }

    cursor.wait_empty(&pipeline.tile_empty);
#pragma unroll
    for (int i = 0; i < C::kTokens / kWarpSize; ++i) {
      pipeline.input_rows[i * kWarpSize + lane_index()] = max(rows[i], 0) / grouping.rows_per_input;
      pipeline.output_rows[i * kWarpSize + lane_index()] = rows[i];
    }
    if (lane_index() == 0) pipeline.tile = tile;
    pipeline.tile_full.arrive();
    if (tile.tokens == 0) return;
  }
}

// All blocks add to the residual at about the same moment. Its lines come to the L2 cache during the steps before that,
// while memory has little to do. The tile's output rows are consecutive.
template <typename C>
__device__ inline void prefetch_residual(const Product& product, const Tile& tile, int first_token, int steps_left) {
  constexpr int kSteps = 8;
  constexpr int kLineChannels = 32;
  constexpr int kRowLines = C::kChannels / kLineChannels;
  constexpr int kStepLines = C::kTokens * kRowLines / kSteps;
  if (steps_left >= kSteps) return;
  for (int line = steps_left * kStepLines + lane_index(); line < (steps_left + 1) * kStepLines; line += kWarpSize) {
    const int token = line / kRowLines;
    const int channel = tile.first_channel + line % kRowLines * kLineChannels;
    if (token < tile.tokens && channel < product.output_width) {
      prefetch_line(product.output.values[first_token + token] + channel * sizeof(float));
    }
  }
}

// Stands in for the block scales of a matrix whose scales the epilogue applies.
static __device__ const float kUnitScale = 1;

// The weight loader's copies of one tile's scales. Lane p fetches those of part p.
template <typename C>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const ProductArgs& args, const Tile& tile) {
    if (!C::kScaled || lane_index() >= C::kParts) return;
    const Matrix& matrix = args.product.matrix;
    const int row = first_row_of<C>(matrix, tile, lane_index());
    if (matrix.format == WeightFormat::kFp8Block) {
      scales_ = matrix.scales + row / kScaleBlock * args.steps;
      stride_ = 1;
      return;
    }
    for (int line = 0; line < C::kPartRows; line += kStepBytes / sizeof(float))
      prefetch_line(matrix.scales + row + line);
  }

  __device__ void load(Pipeline<C>& pipeline, int stage, int step) const {
    if (!C::kScaled || lane_index() >= C::kParts) return;
    copy_word_async(&pipeline.weight_scales[stage][lane_index()], scales_ + step * stride_);
    arrive_after_copies(pipeline.full[stage]);
  }

 private:
  const float* scales_ = &kUnitScale;
  int stride_ = 0;
};

// A step has only a few bytes of each row's scales, too few for TMA. Their line waits in the L2 cache for later steps.
template <typename C>
  requires(C::kNibbles)
class ScaleLoader<C> {
 public:
  __device__ ScaleLoader(const ProductArgs& args, const Tile& tile) : row_bytes_(args.steps * C::kGroupScaleBytes) {
    const Matrix& matrix = args.product.matrix;
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) {
      const int64_t row = first_row_of<C>(matrix, tile, part) + lane_index();
      parts_[part] = static_cast<const std::byte*>(matrix.group_scales) + row * row_bytes_;
    }
  }

  __device__ void load(Pipeline<C>& pipeline, int stage, int step) const {
#pragma unroll
    for (int row = 0; row < C::kRows; row += kWarpSize) {
      const std::byte* const from =
          parts_[row / C::kPartRows] + (row % C::kPartRows * row_bytes_ + step * C::kGroupScaleBytes);
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(
                       shared_address(pipeline.group_scales[stage][row + lane_index()])),
                   "l"(from), "n"(C::kGroupScaleBytes)
                   : "memory");
    }
    arrive_after_copies(pipeline.full[stage]);
  }

 private:
  const std::byte* parts_[C::kParts];
  int row_bytes_;
};

template <typename C>
__device__ inline void load_weights(const ProductArgs& args, Pipeline<C>& pipeline) {
  RingCursor<C::kStages> cursor;
  int first_token = 0;

  const auto load_tile = [&](const Tile& tile) {
    const ScaleLoader<C> scales(args, tile);
#pragma unroll 1
    for (int step = 0; step < args.steps; ++step, cursor.advance()) {
      Mbarrier& full = pipeline.full[cursor.slot];
      cursor.wait_empty(pipeline.empty);
      if (elect_one()) {
        full.arrive_expecting(C::kRows * C::kWeightBytes);
#pragma unroll
        for (int part = 0; part < C::kParts; ++part) {
          tma_load(pipeline.weights[cursor.slot] + part * C::kPartRows * C::kWeightBytes, args.weights, full,
                   int2{step * C::kWeightBytes, first_row_of<C>(args.product.matrix, tile, part)});
        }
      }
      scales.load(pipeline, cursor.slot, step);
      if constexpr (C::kEpilogue == Epilogue::kAddFloat && C::kConsumers > 1) {
        prefetch_residual<C>(args.product, tile, first_token, args.steps - 1 - step);
      }
      __syncwarp();
    }
  };
  pipeline.for_each_tile([&] { first_token = pipeline.output_rows[0]; }, load_tile);
  wait_for_copies();
}

// Gathers the tile's rows, which TMA cannot do. The stage's other rows keep stale bytes that reach no output.
//
// Every instruction here delays the consumers' scaling, so the addresses stay in registers and move once in four steps.
template <typename C>
class TokenLoader {
 public:
  __device__ TokenLoader(const ProductArgs& args, Pipeline<C>& pipeline, int loader)
      : args_(args), pipeline_(pipeline), loader_(loader) {}

  __device__ void run() {
    wait_for_earlier_kernels();
    pipeline_.for_each_tile([&] { find_rows(); }, [&](const Tile& tile) { load_tile(tile.tokens); });
    wait_for_copies();
  }

 private:
  static constexpr int kChunkBytes = 16;
  static constexpr int kLoadersPerRow = kStepBytes / kChunkBytes;
  static constexpr int kRowsAtOnce = kTokenLoaders / kLoadersPerRow;
  static constexpr int kChunks = C::kTokens / kRowsAtOnce;
  static constexpr int kScaleChunks = C::kTokens / kTokenLoaders;

  __device__ int first_token() const { return loader_ / kLoadersPerRow; }
  __device__ int column() const { return loader_ % kLoadersPerRow * kChunkBytes; }

  __device__ void find_rows() {
    const ActivationsView& input = args_.product.input;
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      values_[i] = input.values[pipeline_.input_rows[first_token() + i * kRowsAtOnce]] + column();
#pragma unroll
    for (int i = 0; i < kScaleChunks; ++i) scale_rows_[i] = pipeline_.input_rows[loader_ + i * kTokenLoaders];
  }

  __device__ void load_tile(int tokens) {
#pragma unroll 1
    for (int first_step = 0; first_step < args_.steps; first_step += kScalesPerFetch) {
#pragma unroll
      for (int step = 0; step < kScalesPerFetch; ++step) {
        if (first_step + step == args_.steps) break;
        cursor_.wait_empty(pipeline_.empty);
#pragma unroll
        for (int slice = 0; slice < C::kSlices; ++slice)
          copy_values(slice, (step * C::kSlices + slice) * kStepBytes, tokens);
        if (C::kScaled && step == 0) copy_scales(first_step, tokens);
        arrive_after_copies(pipeline_.full[cursor_.slot]);
        cursor_.advance();
      }
#pragma unroll
      for (const std::byte*& chunk : values_) chunk += kScalesPerFetch * C::kSlices * kStepBytes;
    }
  }

  __device__ void copy_values(int slice, int offset, int tokens) const {
    std::byte* const to = pipeline_.tokens[cursor_.slot][slice] + swizzled_offset(first_token(), column());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (i > 0 && i * kRowsAtOnce % kWarpSize == 0 && i * kRowsAtOnce >= tokens) break;
      copy_chunk_async(to + i * kRowsAtOnce * kStepBytes, values_[i] + offset, i * kRowsAtOnce, tokens - first_token());
    }
  }

  __device__ void copy_scales(int step, int tokens) const {
#pragma unroll
    for (int i = 0; i < kScaleChunks; ++i) {
      copy_chunk_async(&pipeline_.token_scales[cursor_.slot][loader_ + i * kTokenLoaders],
                       args_.product.input.scales[scale_rows_[i]] + step, i * kTokenLoaders, tokens - loader_);
    }
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int loader_;
  RingCursor<C::kStages> cursor_;
  const std::byte* values_[kChunks] = {};
  int scale_rows_[kScaleChunks] = {};
};

}  // namespace headrace::cuda::wide
