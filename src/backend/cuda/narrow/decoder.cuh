// How each weight format becomes BF16 fragments in registers. A piece is the 16 bytes that a thread loads at once.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::narrow {

template <WeightFormat kFormat>
struct Decoder;

template <>
struct Decoder<WeightFormat::kBFloat16> {
  static constexpr int kPieceValues = 8;
  static constexpr bool kHasScales = false;

  // Values 4 * quad to 4 * quad + 3 of a piece, as two pairs.
  __device__ static uint2 widen(const uint4& piece, int quad) {
    return quad == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w};
  }

  // What a widened value is short of the stored one by.
  static constexpr float kWideningFactor = 1;
};

template <>
struct Decoder<WeightFormat::kFp8Block> {
  static constexpr int kPieceValues = 16;
  static constexpr bool kHasScales = true;

  // Moves the sign, exponent and mantissa to their places in BF16 and keeps the exponent's bias, which is exact for
  // subnormal values too. The selectors put each byte in a half of its own, beneath copies of its sign.
  __device__ static uint2 widen(const uint4& piece, int quad) {
    const uint32_t word = quad == 0 ? piece.x : quad == 1 ? piece.y : quad == 2 ? piece.z : piece.w;
    uint2 pairs;
    asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pairs.x) : "r"(word));
    asm("prmt.b32 %0, %1, 0, 0xB3A2;" : "=r"(pairs.y) : "r"(word));
    return {(pairs.x << 4) & 0x87F087F0U, (pairs.y << 4) & 0x87F087F0U};
  }

  static constexpr float kWideningFactor = 0x1p120F;  // The biases are 127 and 7.
};

}  // namespace headrace::cuda::narrow
