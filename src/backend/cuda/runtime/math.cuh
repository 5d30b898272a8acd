// Arithmetic that many kernels share.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <numbers>

#include "backend/cuda/runtime/launch.cuh"

namespace headrace::cuda {

// Over each aligned group of kLanes lanes; every lane gets the result.
template <int kLanes = kWarpSize>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

template <int kLanes = kWarpSize>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
  return value;
}

// One instruction, where __fdividef spends more on subnormal values.
__device__ inline float fast_inverse(float x) {
  float inverse = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

__device__ inline float sigmoid(float x) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -std::numbers::log2e_v<float>));
  return fast_inverse(1.0F + power);
}

__device__ inline float silu(float x) { return x * sigmoid(x); }

// Two BF16 values in a word, the first in its low half.
__device__ inline uint32_t pack_bf16(float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

// An unsigned key that sorts as the float does. Any bits, NaN too, get a place in the order.
__device__ inline uint32_t ordered_key(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits & 0x80000000U ? ~bits : bits | 0x80000000U;
}

__device__ inline float from_ordered_key(uint32_t key) {
  return __uint_as_float(key & 0x80000000U ? key & 0x7FFFFFFFU : ~key);
}

// d[16 x 8] += a[16 x 16] b[16 x 8] on BF16 fragments, laid out as PTX's mma.m16n8k16 describes.
__device__ inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace headrace::cuda
