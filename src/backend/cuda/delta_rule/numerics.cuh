// The arithmetic of one channel, which every kernel of the delta rule shares.
#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/delta_rule/pool.h"
#include "backend/cuda/runtime/activation.cuh"
#include "backend/cuda/runtime/math.cuh"

namespace headrace::cuda::delta_rule {

// A token's vectors. The first three are convolved, and lie in this order in a projection, the filters and a window.
enum Part { kQuery, kKey, kValue, kDecay };
inline constexpr int kConvolvedParts = 3;
inline constexpr int kParts = 4;

// For a pointer that has been through memory or a choice: tells the compiler that it cannot meet shared memory.
template <typename T>
__device__ inline T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// head / (heads / key_heads), exactly, for a fifth of the instructions.
__device__ inline int key_head_of(int head, int heads, int key_heads) {
  return static_cast<int>(__fdividef((head + 0.5F) * key_heads, heads));
}

// One instruction each: the library's forms spend three more on subnormal numbers.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline constexpr float kLog2E = 1.44269504F;

// Two values of either 16-bit type in a word, the first in its low half.
__device__ inline float2 unpack(uint32_t pair, Type type) {
  return type == Type::kFloat16 ? __half22float2(reinterpret_cast<const __half2&>(pair)) : unpack_bf16(pair);
}

__device__ inline uint32_t pack(float first, float second, Type type) {
  const __half2 halves = __floats2half2_rn(first, second);
  return type == Type::kFloat16 ? reinterpret_cast<const uint32_t&>(halves) : pack_bf16(first, second);
}

// Adds to a 16 x 8 tile the dot products of two rows and one column from each quad, whose lanes give 8 terms each.
__device__ inline void add_dot_products(float (&tile)[4], uint4 even_row, uint4 odd_row, uint4 column) {
  mma_bf16(tile, {even_row.x, odd_row.x, even_row.y, odd_row.y}, column.x, column.y);
  mma_bf16(tile, {even_row.z, odd_row.z, even_row.w, odd_row.w}, column.z, column.w);
}

// The same additions as warp_sum<kLanes>() of each sum, but at every stage a lane hands half of its sums over. The
// lanes are kStride apart, and each kLanes / kCount of them in a row get one of the totals.
template <int kLanes, int kStride = 1, int kCount>
__device__ inline float scatter_sums(const float (&sums)[kCount]) {
  if constexpr (kLanes == 1) {
    return sums[0];
  } else if constexpr (kCount == 1) {
    return scatter_sums<kLanes / 2, kStride>({sums[0] + __shfl_xor_sync(kAllLanes, sums[0], kLanes / 2 * kStride)});
  } else {
    const bool upper = (threadIdx.x & kLanes / 2 * kStride) != 0;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = sums[i];
      const float high = sums[i + kCount / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kLanes / 2 * kStride);
    }
    return scatter_sums<kLanes / 2, kStride>(kept);
  }
}

// From a head's decay inputs, with their bias, to exp(g) in [0, 1]. `Decay` has the three forms.
class DecayForm {
 public:
  __device__ DecayForm(const Decay& decay, float log_rate)
      : is_direct_(decay.log_rate == nullptr), log_rate_(log_rate), lower_bound_(decay.lower_bound) {}

  __device__ DecayForm(const float* log_rates, float lower_bound, int head)
      : is_direct_(log_rates == nullptr), log_rate_(is_direct_ ? 0.0F : log_rates[head]), lower_bound_(lower_bound) {}

  template <int kCount>
  __device__ void apply(float (&inputs)[kCount]) const {
    const auto map = [&](const auto& function) {
#pragma unroll
      for (float& x : inputs) x = fast_exp2(function(x));
    };
    const float rate = fast_exp2(kLog2E * log_rate_);
    if (is_direct_) {
      map([](float x) { return kLog2E * x; });
    } else if (lower_bound_ < 0) {
      map([&](float x) { return kLog2E * lower_bound_ * sigmoid(rate * x); });
    } else {
      map([&](float x) { return -rate * softplus2(__fmul_rn(kLog2E, x)); });
    }
  }

 private:
  // log2(1 + 2^x). The logarithm's error is absolute, which would swamp the slowest decays, so those take its series.
  __device__ static float softplus2(float x) {
    const float small = fast_exp2(-fabsf(x));
    return fmaxf(x, 0.0F) + (small < 0x1p-8F ? small * (kLog2E - 0.5F * kLog2E * small) : fast_log2(1.0F + small));
  }

  bool is_direct_;
  float log_rate_;
  float lower_bound_;
};

// What multiplies a key or a query, given the sum of its squares.
class Normalizer {
 public:
  __device__ Normalizer(bool normalize, float scale)
      : weight_(normalize ? 1.0F : 0.0F), offset_(normalize ? 1e-6F : 1.0F), scale_(scale) {}

  __device__ float key(float squares) const { return fast_rsqrt(__fmaf_rn(squares, weight_, offset_)); }
  __device__ float query(float squares) const { return scale_ * key(squares); }

 private:
  float weight_, offset_;  // Either form without a branch.
  float scale_;
};

// Writes the header of a ring whose checkpoint now stands at `position`.
__device__ inline void empty_ring(Ring& ring, int32_t position) {
  static_assert(offsetof(Ring, readers) == sizeof(position));
  *reinterpret_cast<int2*>(in_global(&ring)) = {position, 0};
}

// How the heads of a slot lie.
struct StateLayout {
  Type type;
  int64_t head_stride;

  HEADRACE_PORTABLE static StateLayout of(const Pool& pool) { return {pool.type, pool.head_stride}; }

  __device__ std::byte* state(const Slot& slot, int head) const {
    return in_global(slot.state + head * head_stride * bytes_of(type));
  }
};

}  // namespace headrace::cuda::delta_rule
