// The warpgroups that multiply 4-bit weights. They widen them straight into wgmma's register operand, so the weights
// lie on the M side, and each warpgroup takes half of a tile's rows through all of its tokens.
//
// A thread widens and sums four rows, and may take any four. It takes those whose results are neighbours in the output,
// which it can then write from its registers.
#pragma once

#include "backend/cuda/runtime/decoder.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/wide/epilogue.cuh"

namespace headrace::cuda::wide {

template <typename C>
class NibbleConsumer {
 public:
  // `warp` counts the consumers' warps.
  __device__ NibbleConsumer(const ProductArgs& args, Pipeline<C>& pipeline, int warp)
      : args_(args), pipeline_(pipeline), quad_(warp * (kWarpSize / 4) + lane_index() / 4) {}

  __device__ void run() {
    OutputRows output_rows = {};
    const auto copy_rows = [&] {
#pragma unroll
      for (int i = 0; i < C::kTokens / kWarpSize; ++i)
        output_rows[i] = pipeline_.output_rows[i * kWarpSize + lane_index()];
    };
    const auto work = [&](const Tile& tile) { run_tile<kWarpSize>(tile, output_rows); };
    wait_for_earlier_kernels();
    pipeline_.for_each_tile(copy_rows, work);
  }

 private:
  using Decoder = NibbleDecoder<C::kFormat>;
  static constexpr bool kGated = C::kEpilogue == Epilogue::kGate;
  static constexpr int kThreadRows = 4;            // Row i is half i % 2 of product i / 2.
  using OutputRows = int[C::kTokens / kWarpSize];  // Each lane has every 32nd token's.

  // Of a step: one group of each of the thread's rows.
  struct Groups {
    uint32_t words[kThreadRows][4];
    uint32_t scales[kThreadRows];
  };

  // Under kGate, two rows of the gate and the same two of the up projection.
  __device__ int row_in_tile(int i) const {
    return kGated ? i / 2 * C::kPartRows + interleaved_channel(2 * quad_ + i % 2) : kThreadRows * quad_ + i;
  }

  // Multiplies the fewest tokens that cover the tile, in steps of 32.
  template <int kTokens>
  __device__ void run_tile(const Tile& tile, const OutputRows& output_rows) {
    if constexpr (kTokens < C::kTokens) {
      if (tile.tokens > kTokens) return run_tile<kTokens + kWarpSize>(tile, output_rows);
    }
    float sums[2][kTokens / 2] = {};
    multiply(sums[0], sums[1]);
    write(tile, output_rows, sums);
  }

  // Each word is widened while the products of the one before it run. Registers are too few to carry that on into the
  // next step, so there the other warpgroup fills the gap.
  template <int kCount>
  __device__ void multiply(float (&first)[kCount], float (&second)[kCount]) {
    pin(first);
    pin(second);
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
      const Groups groups = load_groups();
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (word > 1) wgmma_wait<1>();
        start_word(groups, word, first, second);
      }
      wgmma_wait();
      if (lane_index() == 0) pipeline_.empty[cursor_.slot].arrive();
    }
    pin(first);
    pin(second);
  }

  __device__ Groups load_groups() const {
    const int group = lane_index() % 4;
    Groups groups;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = row_in_tile(i);
      const uint4 words =
          reinterpret_cast<const uint4*>(pipeline_.weights[cursor_.slot] + row * C::kWeightBytes)[group];
      groups.words[i][0] = words.x, groups.words[i][1] = words.y, groups.words[i][2] = words.z,
      groups.words[i][3] = words.w;
      groups.scales[i] = Decoder::widen_scale(
          reinterpret_cast<const typename Decoder::Scale*>(pipeline_.group_scales[cursor_.slot][row])[group]);
    }
    return groups;
  }

  template <int kCount>
  __device__ void start_word(const Groups& groups, int word, float (&first)[kCount], float (&second)[kCount]) const {
    uint32_t pairs[kThreadRows][4];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      Decoder::widen(groups.words[i][word], groups.scales[i], pairs[i]);
#pragma unroll
      for (uint32_t& pair : pairs[i]) asm volatile("" : "+r"(pair));  // Keeps the widening ahead of wgmma_begin().
    }
    const SharedOperand tokens = SharedOperand::at(pipeline_.tokens[cursor_.slot][0]);
    wgmma_begin();
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const SharedOperand part = tokens + (word / 2 * C::kTokens * kStepBytes + word % 2 * 64 + j * 16);
      wgmma_bf16(first, {pairs[0][j], pairs[1][j], pairs[0][j + 1], pairs[1][j + 1]}, part, true);
      wgmma_bf16(second, {pairs[2][j], pairs[3][j], pairs[2][j + 1], pairs[3][j + 1]}, part, true);
    }
    wgmma_commit();
  }

  template <int kCount>
  __device__ void write(const Tile& tile, const OutputRows& output_rows, const float (&sums)[2][kCount]) const {
    const Product& product = args_.product;
    const int channel = tile.first_channel + quad_ * (kGated ? 2 : kThreadRows);
#pragma unroll
    for (int run = 0; run < 2 * kCount / kWarpSize; ++run) {
      float own_factor = 1;
      if (kGated && product.input_factors != nullptr && output_rows[run] >= 0)
        own_factor = product.input_factors[output_rows[run]];
#pragma unroll
      for (int i = 0; i < kWarpSize / 4; ++i) {
        const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        const int row = __shfl_sync(kAllLanes, output_rows[run], token);
        const float factor = kGated ? __shfl_sync(kAllLanes, own_factor, token) : 1.0F;
        const int at = run * (kWarpSize / 2) + i / 2 * 4 + i % 2;
        const float4 values{factor * sums[0][at], factor * sums[0][at + 2], factor * sums[1][at],
                            factor * sums[1][at + 2]};
        if (row >= 0 && channel < product.output_width) write_values(product.output.values[row], channel, values);
      }
    }
  }

  __device__ void write_values(std::byte* row, int channel, float4 values) const {
    if constexpr (kGated) {
      const GateActivation activation = args_.product.activation;
      *reinterpret_cast<uint32_t*>(row + channel * sizeof(bf16)) =
          pack_bf16(activate(activation, values.x, values.z), activate(activation, values.y, values.w));
    } else if constexpr (C::kEpilogue == Epilogue::kStoreBf16) {
      *reinterpret_cast<uint2*>(row + channel * sizeof(bf16)) = {pack_bf16(values.x, values.y),
                                                                 pack_bf16(values.z, values.w)};
    } else {
      using Emit = std::conditional_t<C::kEpilogue == Epilogue::kAddFloat, AddChunk, StoreChunk>;
      Emit{}(row + channel * sizeof(float), reinterpret_cast<const uint4&>(values));
    }
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int quad_;  // Four lanes share their rows.
  RingCursor<C::kStages> cursor_;
};

}  // namespace headrace::cuda::wide
