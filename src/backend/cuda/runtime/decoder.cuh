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

  __device__ static uint32_t widen_scale(Scale scale) { return scale * 0x10001U; }

  __device__ static void widen(uint32_t word, uint32_t scale, uint32_t (&pairs)[4]) {
    constexpr uint32_t k128 = 0x43004300;  // Whose last place is worth 1.
    constexpr uint32_t k136 = 0x43084308;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t pair = 0;
      asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(pair) : "r"(word >> 4 * j), "r"(k128));  // a & b | c
      asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(k136));
      pairs[j] = multiply_pairs(pair, scale);
    }
  }
};

// The scaled value is exact.
template <>
struct NibbleDecoder<WeightFormat::kMxfp4> {
  using Scale = uint8_t;

  // 2^-127 is subnormal, and 255 is NaN: both set the mantissa's first bit.
  __device__ static uint32_t widen_scale(Scale scale) {
    return scale * 0x00800080U | (scale == 0 || scale == 255 ? 0x00400040U : 0);
  }

  // An integer product copies each nibble to two places, of which one has the sign where BF16 has it, and the other the
  // exponent and mantissa. The exponent keeps its bias, which is exact for the subnormal 0.5 too.
  __device__ static void widen(uint32_t word, uint32_t scale, uint32_t (&pairs)[4]) {
    constexpr uint32_t kBiasFactor = 0x7E807E80;  // 2^126
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int shift = j % 2 * 4;
      const uint32_t copies = (word >> j / 2 * 8 & 0x000F000FU << shift) * (0x1040U >> shift);
      pairs[j] = multiply_pairs(multiply_pairs(copies & 0x81C081C0U, kBiasFactor), scale);
    }
  }
};

}  // namespace headrace::cuda
