// The warps that load a tile's operands.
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
  __device__ explicit ScaleLoader(const ProductArgs& args) : args_(args) {}

  __device__ void start(const Tile& tile) {
    if (!C::kScaled || lane_index() >= C::kParts) return;
    const Matrix& matrix = args_.product.matrix;
    const int row = first_row_of<C>(matrix, tile, lane_index());
    if (matrix.format == WeightFormat::kFp8Block) {
      scales_ = matrix.scales + row / kScaleBlock * args_.steps;
      stride_ = 1;
      return;
    }
    for (int line = 0; line < C::kPartRows; line += kStepBytes / sizeof(float))
      prefetch_line(matrix.scales + row + line);
  }

  __device__ void load(Pipeline<C>& pipeline, int stage, int step) const {
    if (!C::kScaled || lane_index() >= C::kParts) return;
    copy_word_async(&pipeline.weight_scales[stage][lane_index()], scales_ + step * stride_);
    pipeline.full[stage].arrive_after_word_copies();
  }

 private:
  const ProductArgs& args_;
  const float* scales_ = &kUnitScale;
  int stride_ = 0;
};

// A step has only a few bytes of each row's scales, too few for TMA. Neighbouring lanes fetch those of four steps.
template <typename C>
  requires(C::kNibbles)
class ScaleLoader<C> {
 public:
  __device__ explicit ScaleLoader(const ProductArgs& args) : args_(args) {}

  __device__ void start(const Tile& tile) {
    const Matrix& matrix = args_.product.matrix;
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) {
      const int64_t row = first_row_of<C>(matrix, tile, part) + own_row();
      parts_[part] = static_cast<const std::byte*>(matrix.group_scales) + row * row_bytes();
    }
  }

  __device__ void load(Pipeline<C>& pipeline, int stage, int step) {
    const int ahead = lane_index() % kScalesPerFetch;
    if (step % kScalesPerFetch == 0 && step + ahead < args_.steps) {
      auto* const to = &pipeline.group_scales[(cursor_.slot + ahead) % C::kGroupScaleSlots][own_row()];
#pragma unroll
      for (int part = 0; part < C::kParts; ++part) {
        const std::byte* from = parts_[part] + (step + ahead) * C::kGroupScaleBytes;
#pragma unroll 4
        for (int row = 0; row < C::kPartRows; row += kRowsAtOnce, from += kRowsAtOnce * row_bytes()) {
          asm volatile(
              "cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(shared_address(to[part * C::kPartRows + row])),
              "l"(from), "n"(C::kGroupScaleBytes)
              : "memory");
        }
      }
    }
    pipeline.full[stage].arrive_after_word_copies();
    cursor_.advance();
  }

 private:
  static constexpr int kRowsAtOnce = kWarpSize / kScalesPerFetch;

  __device__ static int own_row() { return lane_index() / kScalesPerFetch; }
  __device__ int row_bytes() const { return args_.steps * C::kGroupScaleBytes; }

  const ProductArgs& args_;
  const std::byte* parts_[C::kParts] = {};
  RingCursor<C::kGroupScaleSlots> cursor_;
};

template <typename C>
__device__ inline void load_weights(const ProductArgs& args, Pipeline<C>& pipeline) {
  RingCursor<C::kStages> cursor;
  ScaleLoader<C> scales(args);
  int first_token = 0;
  uint32_t meetings = 0;

  const auto load_tile = [&](const Tile& tile) {
    scales.start(tile);
#pragma unroll 1
    for (int step = 0; step < args.steps; ++step, cursor.advance()) {
      Mbarrier& full = pipeline.full[cursor.slot];
      cursor.wait_empty(pipeline.empty);
      const bool is_shared = C::kMayPair && tile.is_shared;
      if (is_shared) pipeline.weight_loaders.exchange(0, meetings++);  // The other block's stage is empty too.
      if (elect_one()) {
        full.arrive_expecting(C::kRows * C::kWeightBytes);
#pragma unroll
        for (int box = 0; box < C::kBoxes; ++box) {
          std::byte* const to = pipeline.weights[cursor.slot] + box * C::kBoxRows * C::kWeightBytes;
          const int2 at{(tile.split * args.steps + step) * C::kWeightBytes,
                        first_row_of<C>(args.product.matrix, tile, box % C::kParts) + box / C::kParts * C::kBoxRows};
          if (!is_shared) {
            tma_load(to, args.weights, full, at);
          } else if (box % kPairBlocks == place_in_pair()) {
            tma_load_for_pair(to, args.weights, full, at);
          }
        }
        if (step + kLeadSteps == args.steps) pipeline.tile_wanted.arrive();
      }
      scales.load(pipeline, cursor.slot, step);
      if constexpr (C::kEpilogue == Epilogue::kAddFloat && C::kConsumers > 1) {
        prefetch_residual<C>(args.product, tile, first_token, args.steps - 1 - step);
      }
      __syncwarp();
    }
  };
  pipeline.for_each_tile(
      pipeline.tile_full, [&](const Tile& /*tile*/) { first_token = pipeline.output_rows[0]; }, load_tile);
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
    // The consumers write only what follows from these loads, so they need not wait themselves.
    if (!args_.product.overlap.exists()) wait_for_earlier_kernels();
    pipeline_.for_each_tile(
        pipeline_.input_written, [&](const Tile& /*tile*/) { find_rows(); },
        [&](const Tile& tile) { load_tile(tile.tokens); });
    wait_for_copies();
  }

 private:
  static constexpr int kChunkBytes = 16;
  static constexpr int kLoadersPerRow = kStepBytes / kChunkBytes;
  static constexpr int kRowsAtOnce = kTokenLoaders / kLoadersPerRow;
  static constexpr int kChunks = C::kTokens / kRowsAtOnce;
  static constexpr int kScaleChunks = C::kScaled ? C::kTokens / kTokenLoaders : 1;

  __device__ int first_token() const { return loader_ / kLoadersPerRow; }
  __device__ int column() const { return loader_ % kLoadersPerRow * kChunkBytes; }

  __device__ void find_rows() {
    const ActivationsView& input = args_.product.input;
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      values_[i] = input.values[pipeline_.input_rows[first_token() + i * kRowsAtOnce]] + column();
#pragma unroll
    for (int i = 0; C::kScaled && i < kScaleChunks; ++i)
      scales_[i] = input.scales[pipeline_.input_rows[loader_ + i * kTokenLoaders]];
  }

  __device__ void load_tile(int tokens) {
#pragma unroll 1
    for (int steps_left = args_.steps; steps_left > 0; steps_left -= kScalesPerFetch) {
#pragma unroll
      for (int step = 0; step < kScalesPerFetch; ++step) {
        if (step == steps_left) return;
        cursor_.wait_empty(pipeline_.empty);
#pragma unroll
        for (int slice = 0; slice < C::kSlices; ++slice)
          copy_values(slice, (step * C::kSlices + slice) * kStepBytes, tokens);
        if (C::kScaled && step == 0) copy_scales(tokens);
        pipeline_.full[cursor_.slot].arrive_after_word_copies();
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

  __device__ void copy_scales(int tokens) {
#pragma unroll
    for (int i = 0; i < kScaleChunks; ++i) {
      copy_chunk_async(&pipeline_.token_scales[cursor_.slot][loader_ + i * kTokenLoaders], scales_[i],
                       i * kTokenLoaders, tokens - loader_);
      scales_[i] += kScalesPerFetch;
    }
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int loader_;
  RingCursor<C::kStages> cursor_;
  const std::byte* values_[kChunks] = {};
  const float* scales_[kScaleChunks] = {};
};

}  // namespace headrace::cuda::wide
