// The warpgroups that multiply. Each takes 64 of a tile's tokens through all of its rows; but see Config::kHalves.
//
// The stage's barrier is all that orders the loaders' cp.async copies before wgmma's reads. A proxy fence in every step
// would also wait for the last tile's stores.
#pragma once

#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/wide/epilogue.cuh"

namespace headrace::cuda::wide {

template <typename C>
class Consumer {
 public:
  // `warp` counts the consumers' warps.
  __device__ Consumer(const ProductArgs& args, Pipeline<C>& pipeline, int warp)
      : args_(args), pipeline_(pipeline), warp_(warp) {}

  __device__ void run() {
    int output_row = 0;
    const auto copy_rows = [&](const Tile& tile) {
      output_row = pipeline_.output_rows[first_token(tile) + warp_token() + lane_index() % kWarpTokens];
    };
    const auto work = [&](Tile tile) {
      if constexpr (C::kHalves) {
        if (is_halved(tile)) {
          tile.first_channel += consumer() * Half::kChannels;
          return run_tile<Half>(tile, output_row);
        }
      }
      if (tile.tokens <= first_token(tile)) return skip_tile();
      run_tile<C>(tile, output_row);
    };
    pipeline_.for_each_tile(pipeline_.tile_full, copy_rows, work);
  }

 private:
  using Half = Config<C::kFormat, C::kEpilogue, kConsumerTokens, C::kRows / 2>;
  static constexpr int kWarps = kWarpgroupSize / kWarpSize;
  static constexpr int kWgmmaBytes = 32;
  // In FP8, the rows that are multiplied at once, and then scaled. Under kGate they are a box of each part.
  static constexpr int kBatchRows = C::kPartRows;
  static constexpr int kBatchBoxes = kBatchRows / C::kBoxRows;

  __device__ bool is_halved(const Tile& tile) const { return C::kHalves && tile.tokens <= kConsumerTokens; }
  __device__ int consumer() const { return warp_ / kWarps; }
  __device__ int first_token(const Tile& tile) const { return is_halved(tile) ? 0 : consumer() * kConsumerTokens; }
  __device__ int warp_token() const { return warp_ % kWarps * kWarpTokens; }

  // Own is C or Half.
  template <typename Own>
  __device__ void run_tile(const Tile& tile, int output_row) {
    float sums[Own::kRows / 2] = {};
    if constexpr (C::kScaled) {
      multiply_fp8<Own>(sums);
    } else {
      multiply_bf16(sums);
    }
    if (tile.tokens <= first_token(tile) + warp_token() || tile.first_channel >= args_.product.output_width) return;
    if (C::kScaled && args_.product.matrix.format == WeightFormat::kFp8Channel) {
      apply_channel_scales<Own>(args_.product.matrix, tile, sums);
    }
    write_tile<Own>({args_.product, pipeline_.staging[warp_], tile.first_channel, output_row}, sums,
                    [&](float (&largest)[2]) {
                      if constexpr (Own::kRows < C::kRows) share_largest(largest);
                    });
  }

  // With the other consumer's warp of the same tokens.
  __device__ void share_largest(float (&largest)[2]) const {
    const auto slot = [&](int warp) { return reinterpret_cast<float2*>(pipeline_.staging[warp]) + lane_index(); };
    const int barrier = 1 + warp_ % kWarps;
    *slot(warp_) = {largest[0], largest[1]};
    named_barrier_sync(barrier, 2 * kWarpSize);
    const float2 other = *slot(warp_ ^ kWarps);
    named_barrier_sync(barrier, 2 * kWarpSize);
    largest[0] = fmaxf(largest[0], other.x);
    largest[1] = fmaxf(largest[1], other.y);
  }

  __device__ SharedOperand tokens(int first) const {
    return SharedOperand::at(pipeline_.tokens[cursor_.slot][0] + first * kStepBytes);
  }

  __device__ SharedOperand weights() const { return SharedOperand::at(pipeline_.weights[cursor_.slot]); }

  __device__ void release(int stage) {
    if (lane_index() == 0) pipeline_.empty[stage].arrive();
  }

  __device__ void skip_tile() {
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
      __syncwarp();
      release(cursor_.slot);
    }
  }

  __device__ void multiply_bf16(float (&sums)[C::kRows / 2]) {
    int previous = 0;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes)
        wgmma_bf16(sums, tokens(consumer() * kConsumerTokens) + byte, weights() + byte, true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = cursor_.slot;
    }
    wgmma_wait();
    pin(sums);
    release(previous);
  }

  // A step is one scale block. Its products are scaled and added in fp32, which also keeps the tensor cores' short
  // accumulator from losing bits along a row.
  template <typename Own>
  __device__ void multiply_fp8(float (&sums)[Own::kRows / 2]) {
    constexpr bool kIsHalf = Own::kRows < C::kRows;
    constexpr int kBatches = Own::kRows / kBatchRows;
    constexpr int kBoxSums = C::kBoxRows / 2;
    const int first = kIsHalf ? 0 : consumer() * kConsumerTokens;
    const int token = first + warp_token() + lane_index() / 4;
    float4 token_scales[2] = {};  // Of this thread's two tokens; x is the present step's.
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const int batch_in_stage = kIsHalf ? consumer() : batch;
        float products[kBatchRows / 2];
        start_batch(products, first, batch_in_stage);
        if (batch == 0 && step % kScalesPerFetch == 0) {
          token_scales[0] = pipeline_.token_scales[cursor_.slot][token];
          token_scales[1] = pipeline_.token_scales[cursor_.slot][token + 8];
        }
        float scales[kBatchBoxes][2];
#pragma unroll
        for (int box = 0; box < kBatchBoxes; ++box) {
          const float weight_scale = pipeline_.weight_scales[cursor_.slot][kBatchBoxes > 1 ? box : batch_in_stage];
          scales[box][0] = weight_scale * token_scales[0].x;
          scales[box][1] = weight_scale * token_scales[1].x;
        }
        wgmma_wait();
        pin(products);
        if (batch == kBatches - 1) release(cursor_.slot);
#pragma unroll
        for (int i = 0; i < kBatchRows / 2; ++i) {
          const int box = i / kBoxSums;
          sums[box * Own::kPartRows / 2 + batch * kBoxSums + i % kBoxSums] += scales[box][i / 2 % 2] * products[i];
        }
      }
#pragma unroll
      for (float4& next : token_scales) next = {next.y, next.z, next.w, next.w};
    }
  }

  __device__ void start_batch(float (&products)[kBatchRows / 2], int first_token, int batch) const {
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_e4m3(products, tokens(first_token) + byte, weights() + (batch * kBatchRows * kStepBytes + byte), byte > 0);
    }
    wgmma_commit();
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int warp_;
  RingCursor<C::kStages> cursor_;
};

}  // namespace headrace::cuda::wide
