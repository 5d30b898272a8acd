// The warpgroups that multiply. Each takes 64 of a tile's tokens through all of its rows, and never waits for the
// other.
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
    const auto copy_rows = [&] {
      output_row = pipeline_.output_rows[warp_ * kWarpTokens + lane_index() % kWarpTokens];
    };
    const auto work = [&](const Tile& tile) {
      if (tile.tokens <= first_token()) return skip_tile();
      Sums sums = {};
      if constexpr (C::kScaled) {
        multiply_fp8(sums);
      } else {
        multiply_bf16(sums);
      }
      if (tile.tokens <= warp_ * kWarpTokens) return;
      if (C::kScaled && args_.product.matrix.format == WeightFormat::kFp8Channel) {
        apply_channel_scales<C>(args_.product.matrix, tile, sums);
      }
      write_tile<C>({args_.product, pipeline_.staging[warp_], tile.first_channel, output_row}, sums);
    };
    wait_for_earlier_kernels();
    pipeline_.for_each_tile(copy_rows, work);
  }

 private:
  using Sums = float[C::kRows / 2];
  static constexpr int kWgmmaBytes = 32;

  // Of the warpgroup.
  __device__ int first_token() const { return warp_ * kWarpTokens / kConsumerTokens * kConsumerTokens; }

  __device__ SharedOperand tokens() const {
    return SharedOperand::at(pipeline_.tokens[cursor_.slot][0] + first_token() * kStepBytes);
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

  __device__ void multiply_bf16(Sums& sums) {
    int previous = 0;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes)
        wgmma_bf16(sums, tokens() + byte, weights() + byte, true);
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
  __device__ void multiply_fp8(Sums& sums) {
    const int token = warp_ * kWarpTokens + lane_index() / 4;
    float4 token_scales[2] = {};  // Of this thread's two tokens; x is the present step's.
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
#pragma unroll
      for (int part = 0; part < C::kParts; ++part) {
        float products[C::kPartRows / 2];
        start_part(products, part);
        if (part == 0 && step % kScalesPerFetch == 0) {
          token_scales[0] = pipeline_.token_scales[cursor_.slot][token];
          token_scales[1] = pipeline_.token_scales[cursor_.slot][token + 8];
        }
        const float weight_scale = pipeline_.weight_scales[cursor_.slot][part];
        const float scales[2] = {weight_scale * token_scales[0].x, weight_scale * token_scales[1].x};
        wgmma_wait();
        pin(products);
        if (part == C::kParts - 1) release(cursor_.slot);
#pragma unroll
        for (int i = 0; i < C::kPartRows / 2; ++i) sums[part * C::kPartRows / 2 + i] += scales[i / 2 % 2] * products[i];
      }
#pragma unroll
      for (float4& next : token_scales) next = {next.y, next.z, next.w, next.w};
    }
  }

  __device__ void start_part(float (&products)[C::kPartRows / 2], int part) const {
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
      wgmma_e4m3(products, tokens() + byte, weights() + (part * C::kPartRows * kStepBytes + byte), byte > 0);
    }
    wgmma_commit();
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int warp_;
  RingCursor<C::kStages> cursor_;
};

}  // namespace headrace::cuda::wide
