// Products of few rows with `expand`, whose weights go straight from global memory to registers.
#pragma once

#include "backend/cuda/attention/latent.cuh"
#include "backend/cuda/attention/split.cuh"

namespace headrace::cuda::attention {

inline constexpr int kMmaRows = 16;
inline constexpr int kDeepSteps = kHeadSize / 32;

// d += a b over 32 of the inner dimension, of which lane t of each four holds the t-th piece: for rows g and g + 8 of a
// and for column g of b, where g = lane / 4. The order along that dimension is not mma's, but it is the same on both
// sides.
__device__ inline void deep_mma(float (&d)[4], uint4 upper, uint4 lower, uint4 b) {
  mma_bf16(d, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma_bf16(d, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

__device__ inline const bf16* expand_row(const LatentAttentionArgs& args, int head, int row) {
  return static_cast<const bf16*>(args.expand.data) + (head * 2 * kHeadSize + row) * kLatentSize;
}

// Merges the partial results, which are latents, and expands them to args.out.
void merge_and_expand(const LatentAttentionArgs& args, const Rows& rows, const Split& split, cudaStream_t stream);

}  // namespace headrace::cuda::attention
