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
    const auto copy_rows = [&](const Tile& /*tile*/) {
#pragma unroll
      for (int i = 0; i < C::kTokens / kWarpSize; ++i)
        output_rows[i] = pipeline_.output_rows[i * kWarpSize + lane_index()];
    };
    const auto work = [&](const Tile& tile) {
      Sums sums = {};
      multiply_fewest<kNibbleTokens>(tile.tokens, sums);
      write(tile, output_rows, sums);
    };
    pipeline_.for_each_tile(pipeline_.tile_full, copy_rows, work);
  }

 private:
  using Decoder = NibbleDecoder<C::kFormat>;
  static constexpr bool kGated = C::kEpilogue == Epilogue::kGate;
  static constexpr int kGroupWords = kScaleGroup / 8;
  static constexpr int kThreadRows = 4;            // Row i is half i % 2 of product i / 2.
  using OutputRows = int[C::kTokens / kWarpSize];  // Each lane has every 32nd token's.
  using Sums = float[2][C::kTokens / 2];

  // Of a step: one group of each of the thread's rows.
  struct Groups {
    uint32_t words[kThreadRows][kGroupWords];
    typename Decoder::WideScale scales[kThreadRows];
  };

  // Under kGate, two rows of the gate and the same two of the up projection.
  __device__ int row_in_tile(int i) const {
    return kGated ? i / 2 * C::kPartRows + interleaved_channel(2 * quad_ + i % 2) : kThreadRows * quad_ + i;
  }

  // Multiplies the fewest tokens that cover the tile.
  template <int kTokens>
  __device__ void multiply_fewest(int tokens, Sums& sums) {
    if constexpr (kTokens < C::kTokens) {
      if (tokens > kTokens) return multiply_fewest<kTokens + kNibbleTokens>(tokens, sums);
    }
    using Used = float[kTokens / 2];
    multiply(reinterpret_cast<Used&>(sums[0]), reinterpret_cast<Used&>(sums[1]));
  }

  // While one warpgroup widens a step, the tensor cores work for the other.
  template <int kCount>
  __device__ void multiply(float (&first)[kCount], float (&second)[kCount]) {
    pin(first);
    pin(second);
#pragma unroll 1
    for (int step = 0; step < args_.steps; ++step, cursor_.advance(), scale_cursor_.advance()) {
      cursor_.wait_full(pipeline_.full);
      start_step(load_groups(), first, second);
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
          reinterpret_cast<const typename Decoder::Scale*>(pipeline_.group_scales[scale_cursor_.slot][row])[group]);
    }
    return groups;
  }

  template <int kCount>
  __device__ void start_step(const Groups& groups, float (&first)[kCount], float (&second)[kCount]) const {
    uint32_t widened[kGroupWords][kThreadRows][4];
#pragma unroll
    for (int word = 0; word < kGroupWords; ++word) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        Decoder::widen(groups.words[i][word], groups.scales[i], widened[word][i]);
#pragma unroll
        for (uint32_t& pair : widened[word][i]) asm volatile("" : "+r"(pair));  // Keeps it ahead of wgmma_begin().
      }
    }
    const SharedOperand tokens = SharedOperand::at(pipeline_.tokens[cursor_.slot][0]);
    wgmma_begin();
#pragma unroll
    for (int word = 0; word < kGroupWords; ++word) {
      const auto& pairs = widened[word];
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const SharedOperand part = tokens + (word / 2 * C::kTokens * kStepBytes + word % 2 * 64 + j * 16);
        wgmma_bf16(first, {pairs[0][j], pairs[1][j], pairs[0][j + 1], pairs[1][j + 1]}, part, true);
        wgmma_bf16(second, {pairs[2][j], pairs[3][j], pairs[2][j + 1], pairs[3][j + 1]}, part, true);
      }
    }
    wgmma_commit();
  }

  __device__ void write(const Tile& tile, const OutputRows& output_rows, const Sums& sums) const {
    const GateActivation activation = args_.product.activation;
    const auto write_gated = [&](const auto& gate) {
      write_tokens<uint32_t>(tile, output_rows, sums, [&](float4 values) {
        return pack_bf16(gate(values.x, values.z), gate(values.y, values.w));
      });
    };
    if constexpr (kGated) {
      if (activation.is_situ()) return write_gated([&](float gate, float up) { return situ(activation, gate, up); });
      write_gated([](float gate, float up) { return silu(gate) * up; });
    } else if constexpr (C::kEpilogue == Epilogue::kStoreBf16) {
      write_tokens<uint2>(tile, output_rows, sums, [](float4 values) {
        return uint2{pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
      });
    } else {
      write_tokens<uint4>(tile, output_rows, sums, [](float4 values) { return reinterpret_cast<uint4&>(values); });
    }
  }

  // pack(float4) turns the sums of the thread's rows into its Chunk of a token's output.
  template <typename Chunk, typename Pack>
  __device__ void write_tokens(const Tile& tile, const OutputRows& output_rows, const Sums& sums,
                               const Pack& pack) const {
    constexpr int kChunkChannels = kGated ? 2 : kThreadRows;
    constexpr int kChunks = kNibbleTokens / 4;
    const Product& product = args_.product;
    const int channel = tile.first_channel + quad_ * kChunkChannels;
    const int tokens = channel < product.output_width ? tile.tokens : 0;
    const int column = channel / kChunkChannels * int{sizeof(Chunk)};

    float factors[C::kTokens / kWarpSize];
#pragma unroll
    for (int run = 0; run < C::kTokens / kWarpSize; ++run) {
      const bool has_factor = kGated && product.input_factors != nullptr && output_rows[run] >= 0;
      factors[run] = kNibbleShortfall * (has_factor ? __ldcg(&product.input_factors[output_rows[run]]) : 1.0F);
    }
#pragma unroll
    for (int first = 0; first < C::kTokens; first += kNibbleTokens) {
      if (first >= tile.tokens) break;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int token = first + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        const int row = __shfl_sync(kAllLanes, output_rows[first / kWarpSize], token);
        const float factor = kGated ? __shfl_sync(kAllLanes, factors[first / kWarpSize], token) : kNibbleShortfall;
        const int at = first / 2 + i / 2 * 4 + i % 2;
        const Chunk chunk = pack(
            float4{factor * sums[0][at], factor * sums[0][at + 2], factor * sums[1][at], factor * sums[1][at + 2]});
        emit_if(token < tokens, row * product.output.values.stride + column, chunk);
      }
    }
  }

  template <typename Chunk>
  __device__ void emit_if(bool is_wanted, int64_t offset, Chunk chunk) const {
    // Computed in any case, since branches would keep the chunks from overlapping.
    asm volatile("" : "+l"(offset), "+r"(reinterpret_cast<uint32_t&>(chunk)));
    std::byte* const to = args_.product.output.values.data + offset;
    if constexpr (C::kEpilogue == Epilogue::kAddFloat) {
      if (is_wanted) AddChunk{}(to, chunk);
    } else {
      if (is_wanted) *reinterpret_cast<Chunk*>(to) = chunk;
    }
  }

  const ProductArgs& args_;
  Pipeline<C>& pipeline_;
  int quad_;  // Four lanes share their rows.
  RingCursor<C::kStages> cursor_;
  RingCursor<C::kGroupScaleSlots> scale_cursor_;
};

}  // namespace headrace::cuda::wide
