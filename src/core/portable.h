// Small functions that the host and the GPU share, so that both compute the same bits.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HEADRACE_PORTABLE __host__ __device__ inline
#else
#define HEADRACE_PORTABLE inline
#endif

namespace headrace {

template <typename T>
HEADRACE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
HEADRACE_PORTABLE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Element `counter` of the SplitMix64 sequence that starts at `seed`.
HEADRACE_PORTABLE constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Uniform in (0, 1): neither end occurs.
HEADRACE_PORTABLE constexpr float random_unit(uint64_t seed, uint64_t counter) {
  return (static_cast<float>(random_bits(seed, counter) >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace headrace
