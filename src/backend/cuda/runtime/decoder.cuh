// How the 4-bit formats become BF16 in registers.
//
// widen(word, scale, pairs) takes the 8 consecutive values of a word and the scale of their group, as widen_scale()
// gives it. pairs[j] gets value j in its low half and value j + 4 in its high half, both scaled. That order costs the
// fewest instructions, and a product only needs its activations in the same one.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "blocks/weights.h"

namespace headrace::cuda {

// The codes' bits are read as tiny BF16 values, and one product both scales them and makes them large again. So that
// its factor is finite, widened values fall short by this power of two, which the sums must make up. That changes no
// rounding for scales from 2^-94 to 2^26; larger ones give infinities or NaN.
inline constexpr int kNibbleShortfallBits = 32;
inline constexpr float kNibbleShortfall = 1ULL << kNibbleShortfallBits;

// 2^exponent in both halves.
constexpr uint32_t power_of_two_pair(int exponent) { return (127 + exponent) * 0x00800080U; }

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

template <WeightFormat kFormat>
struct NibbleDecoder;

// The scaled value is rounded to BF16, as it is in a checkpoint that is decompressed.
template <>
struct NibbleDecoder<WeightFormat::kInt4> {
  using Scale = uint16_t;

  struct WideScale {
    uint32_t factors[2];  // For a byte's low and high half.
    uint32_t offset;
  };

  // As a BF16 value, a byte is that many times 2^-133.
  __device__ static WideScale widen_scale(Scale scale) {
    const uint32_t pair = scale * 0x10001U;
    return {{multiply_pairs(pair, power_of_two_pair(133 - kNibbleShortfallBits)),
             multiply_pairs(pair, power_of_two_pair(129 - kNibbleShortfallBits))},
            multiply_pairs(pair, power_of_two_pair(3 - kNibbleShortfallBits) | 0x80008000U)};
  }

  __device__ static void widen(uint32_t word, const WideScale& scale, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t codes = word >> j / 2 * 8 & 0x000F000FU << j % 2 * 4;
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pairs[j]) : "r"(codes), "r"(scale.factors[j % 2]), "r"(scale.offset));
    }
  }
};

// The scaled value is exact.
template <>
struct NibbleDecoder<WeightFormat::kMxfp4> {
  using Scale = uint8_t;
  using WideScale = uint32_t;

  // The codes' exponents keep their bias, which is 126 less than BF16's. The byte 255 becomes NaN.
  __device__ static WideScale widen_scale(Scale scale) {
    return min((scale + 126U - kNibbleShortfallBits) << 7, 0x7FFFU) * 0x10001U;
  }

  // An integer product copies each nibble to two places, of which one has the sign where BF16 has it, and the other the
  // exponent and mantissa. That is exact for the subnormal 0.5 too.
  __device__ static void widen(uint32_t word, WideScale scale, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int shift = j % 2 * 4;
      const uint32_t copies = (word >> j / 2 * 8 & 0x000F000FU << shift) * (0x1040U >> shift);
      pairs[j] = multiply_pairs(copies & 0x81C081C0U, scale);
    }
  }
};

}  // namespace headrace::cuda
