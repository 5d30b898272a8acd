// What latent attention's decoding and prefill share.
#pragma once

#include "backend/cuda/attention/rows.cuh"
#include "blocks/blocks.h"

namespace headrace::cuda::attention {

inline constexpr int kLatentSize = LatentAttention::kLatentSize;
inline constexpr int kSharedKeySize = LatentAttention::kSharedKeySize;
inline constexpr int kHeadSize = LatentAttention::kHeadSize;
inline constexpr int kCachedValues = LatentAttention::cached_values();
inline constexpr int kQuerySize = kHeadSize + kSharedKeySize;

size_t latent_decode_workspace_bytes(int heads, const StepLimits& limits);

// One token's c | r, held by a warp.
class Latent {
 public:
  using Normalizer = PieceNorm<kWarpSize>;

  __device__ static Normalizer normalizer(const Norm& norm) { return {norm, column(0), column(1)}; }

  __device__ explicit Latent(const bf16* from) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (column(i) < kCachedValues) pieces_[i] = load_piece(from + column(i));
    }
  }

  __device__ void normalize(const Normalizer& norm) {
    Floats latent[] = {Floats::of(pieces_[0]), Floats::of(pieces_[1])};
    norm.apply(latent);
    pieces_[0] = latent[0].rounded();
    pieces_[1] = latent[1].rounded();
  }

  __device__ void store(bf16* to) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (column(i) < kCachedValues) store_piece(to + column(i), pieces_[i]);
    }
  }

 private:
  static constexpr int kPieces = 3;  // Two of c, and in the first lanes one of r.
  static_assert(kLatentSize == 2 * kWarpSize * kPieceValues);

  __device__ static int column(int piece) { return (piece * kWarpSize + lane_index()) * kPieceValues; }

  uint4 pieces_[kPieces] = {};
};

}  // namespace headrace::cuda::attention
