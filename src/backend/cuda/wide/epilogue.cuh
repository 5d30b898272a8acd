// What a consumer warp does with the finished sums of its 16 tokens.
#pragma once

#include "backend/cuda/runtime/activation.cuh"
#include "backend/cuda/wide/channels.cuh"
#include "backend/cuda/wide/pipeline.cuh"

namespace headrace::cuda::wide {

// Turns wgmma's layout into whole cache lines, through a buffer of 16 rows of 128 bytes.
struct RowWriter {
  const Product& product;
  std::byte* staging;
  int first_channel;
  int output_row;  // Of the warp's token lane % 16, or -1.

  __device__ int row_of(int token) const { return __shfl_sync(kAllLanes, output_row, token); }

  static constexpr int kStagedChannels = 16;

  // Takes the thread's pairs of kStagedChannels, in wgmma's order.
  template <typename Pair>
  __device__ void stage(int first, const Pair (&pairs)[4]) const {
    constexpr int kValueBytes = sizeof(Pair) / 2;
    const int lane = lane_index();
    if constexpr (kValueBytes == sizeof(bf16)) {
      const std::byte* const to = staging + swizzled_offset(lane % 16, (first + lane / 16 * 8) * kValueBytes);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = swizzled_offset(lane / 4 + i % 2 * 8, (first + i / 2 * 8 + lane % 4 * 2) * kValueBytes);
        *reinterpret_cast<Pair*>(staging + offset) = pairs[i];
      }
    }
  }

  // pack(i) gives the output for sums i and i + 1, and emit(address, uint4) writes 16 bytes of it.
  template <int kChannels, typename Pack, typename Emit>
  __device__ void write(const Pack& pack, const Emit& emit) const {
    using Pair = decltype(pack(0));
    constexpr int kValueBytes = sizeof(Pair) / 2;
    constexpr int kPassChannels = kStepBytes / kValueBytes < kChannels ? kStepBytes / kValueBytes : kChannels;
    const int lane = lane_index();
    const int column = lane % 8 * 16;
    const int channels_left = product.output_width - first_channel;

    int rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = row_of(4 * i + lane / 8);

#pragma unroll
    for (int channel = 0; channel < kChannels; channel += kPassChannels) {
#pragma unroll
      for (int first = 0; first < kPassChannels; first += kStagedChannels) {
        const int i = (channel + first) / 2;
        stage<Pair>(first, {pack(i), pack(i + 2), pack(i + 4), pack(i + 6)});
      }
      __syncwarp();
      const bool is_wanted = channel < channels_left && column < kPassChannels * kValueBytes;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 chunk = *reinterpret_cast<const uint4*>(staging + swizzled_offset(4 * i + lane / 8, column));
        std::byte* const line = product.output.values[rows[i]] + first_channel * kValueBytes + column;
        if (is_wanted && rows[i] >= 0) emit(line + channel * kValueBytes, chunk);
      }
      __syncwarp();
    }
  }
};

struct StoreChunk {
  __device__ void operator()(std::byte* to, uint4 chunk) const { *reinterpret_cast<uint4*>(to) = chunk; }
};

// Each value gets one addition, so the result is deterministic. The atomic only spares the wait for a load.
struct AddChunk {
  __device__ void operator()(std::byte* to, uint4 chunk) const {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(__uint_as_float(chunk.x)),
                 "f"(__uint_as_float(chunk.y)), "f"(__uint_as_float(chunk.z)), "f"(__uint_as_float(chunk.w)));
  }
};

// With one special-function instruction instead of two. Its error, 2^-11 of x, vanishes in a rounding to FP8.
__device__ inline float coarse_silu(float x) {
  const float half = 0.5F * x;
  return fmaf(half, fast_tanh(half), half);
}

template <typename C>
__device__ inline void apply_channel_scales(const Matrix& matrix, const Tile& tile, float (&sums)[C::kRows / 2]) {
#pragma unroll
  for (int part = 0; part < C::kParts; ++part) {
    const float* const scales = matrix.scales + first_row_of<C>(matrix, tile, part) + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < C::kPartRows / 2; ++i) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(scales + i / 4 * 8));
      sums[part * C::kPartRows / 2 + i] *= i % 2 == 0 ? pair.x : pair.y;
    }
  }
}

// Leaves the activations in the first half of the sums.
template <typename C>
__device__ inline void activate_sums(const RowWriter& writer, float (&sums)[C::kRows / 2]) {
  constexpr int kValues = C::kChannels / 2;
  const Product& product = writer.product;
  if (product.input_factors != nullptr) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = writer.row_of(lane_index() / 4 + 8 * half);
      factors[half] = row >= 0 ? __ldcg(&product.input_factors[row]) : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < 2 * kValues; ++i) sums[i] *= factors[i / 2 % 2];
  }
  if (product.activation.is_situ()) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = situ(product.activation, sums[i], sums[kValues + i]);
  } else {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = (C::kScaled ? coarse_silu(sums[i]) : silu(sums[i])) * sums[kValues + i];
  }
}

// The tile's channels are one scale block. share(largest) makes the largest magnitudes of the thread's two tokens those
// of the whole block, if another warp has part of it.
template <int kCount, typename Share>
__device__ inline void write_fp8(const RowWriter& writer, float (&sums)[kCount], const Share& share) {
  constexpr int kValues = kCount / 2;
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < kValues; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(sums[i]));
#pragma unroll
  for (float& value : largest) value = warp_max<4>(value);
  share(largest);

  float inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = fp8_scale(largest[half]);
    const int row = writer.row_of(lane_index() / 4 + 8 * half);
    if (row >= 0 && lane_index() % 4 == 0)
      writer.product.output.scales[row][writer.first_channel / kScaleBlock] = scale;
    inverse[half] = 1.0F / scale;
  }
  writer.write<kCount>([&](int i) { return pack_fp8(sums[i] * inverse[i / 2 % 2], sums[i + 1] * inverse[i / 2 % 2]); },
                       StoreChunk{});
}

template <typename C, typename Share>
__device__ inline void write_tile(const RowWriter& writer, float (&sums)[C::kRows / 2], const Share& share) {
  const auto as_floats = [&](int i) { return float2{sums[i], sums[i + 1]}; };
  if constexpr (C::kEpilogue == Epilogue::kGate) activate_sums<C>(writer, sums);
  if constexpr (C::kEpilogue == Epilogue::kStoreFloat) {
    writer.write<C::kChannels>(as_floats, StoreChunk{});
  } else if constexpr (C::kEpilogue == Epilogue::kAddFloat) {
    writer.write<C::kChannels>(as_floats, AddChunk{});
  } else if constexpr (C::kEpilogue == Epilogue::kGate && C::kScaled) {
    write_fp8(writer, sums, share);
  } else {
    writer.write<C::kChannels>([&](int i) { return pack_bf16(sums[i], sums[i + 1]); }, StoreChunk{});
  }
}

}  // namespace headrace::cuda::wide
