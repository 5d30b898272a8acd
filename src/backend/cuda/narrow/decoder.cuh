// How each weight format becomes BF16 fragments in registers. A piece is the 16 bytes that a thread reads at once, and
// an octet is 8 of its values.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/decoder.cuh"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::narrow {

// What one scale covers.
enum class Scaling : uint8_t { kNone, kRow, kBlock, kPiece };

__device__ inline uint32_t word_of(const uint4& piece, int index) {
  return index == 0 ? piece.x : index == 1 ? piece.y : index == 2 ? piece.z : piece.w;
}

// For formats whose pairs are adjacent values, and which leave their scales to the sums.
struct InOrder {
  static constexpr float kWideningFactor = 1;  // What a widened value is short of the stored one by.

  // Puts an octet of activations in the order of the weights.
  __device__ static uint4 arrange(uint4 values) { return values; }
};

// widen(piece, octet, scale) gives an octet as four pairs. Only Scaling::kPiece has a `scale`.
template <WeightFormat kFormat>
struct Decoder;

template <>
struct Decoder<WeightFormat::kBFloat16> : InOrder {
  static constexpr int kPieceValues = 8;
  static constexpr Scaling kScaling = Scaling::kNone;

  __device__ static uint4 widen(const uint4& piece, int /*octet*/, uint32_t /*scale*/) { return piece; }
};

template <WeightFormat kFormat>
  requires(is_fp8(kFormat))
struct Decoder<kFormat> : InOrder {
  static constexpr int kPieceValues = 16;
  static constexpr Scaling kScaling = kFormat == WeightFormat::kFp8Block ? Scaling::kBlock : Scaling::kRow;
  static constexpr float kWideningFactor = 0x1p120F;  // The exponents' biases are 127 and 7.

  __device__ static uint4 widen(const uint4& piece, int octet, uint32_t /*scale*/) {
    const uint32_t first = word_of(piece, 2 * octet);
    const uint32_t second = word_of(piece, 2 * octet + 1);
    return {widen_pair<0x9180>(first), widen_pair<0xB3A2>(first), widen_pair<0x9180>(second),
            widen_pair<0xB3A2>(second)};
  }

 private:
  // Moves the sign, exponent and mantissa to their places in BF16 and keeps the exponent's bias, which is exact for
  // subnormal values too. The selector puts each byte in a half of its own, beneath copies of its sign.
  template <uint32_t kSelector>
  __device__ static uint32_t widen_pair(uint32_t word) {
    uint32_t pair = 0;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
    return (pair << 4) & 0x87F087F0U;
  }
};

template <WeightFormat kFormat>
  requires(is_4bit(kFormat))
struct Decoder<kFormat> {
  using Nibbles = NibbleDecoder<kFormat>;
  static constexpr int kPieceValues = kScaleGroup;
  static constexpr Scaling kScaling = Scaling::kPiece;
  static constexpr float kWideningFactor = kNibbleShortfall;

  __device__ static uint32_t load_scale(const Matrix& matrix, int row, int column) {
    return static_cast<const typename Nibbles::Scale*>(
        matrix.group_scales)[int64_t{row} * (matrix.cols / kScaleGroup) + column / kScaleGroup];
  }

  __device__ static uint4 widen(const uint4& piece, int octet, uint32_t scale) {
    uint32_t pairs[4];
    Nibbles::widen(word_of(piece, octet), Nibbles::widen_scale(scale), pairs);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  __device__ static uint4 arrange(uint4 values) {
    return {__byte_perm(values.x, values.z, 0x5410), __byte_perm(values.x, values.z, 0x7632),
            __byte_perm(values.y, values.w, 0x5410), __byte_perm(values.y, values.w, 0x7632)};
  }
};

}  // namespace headrace::cuda::narrow
