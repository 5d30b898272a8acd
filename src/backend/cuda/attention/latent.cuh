// What latent attention's decoding and prefill share.
#pragma once

#include "backend/cuda/attention/rotation.cuh"
#include "blocks/blocks.h"

namespace headrace::cuda::attention {

inline constexpr int kLatentSize = LatentAttention::kLatentSize;
inline constexpr int kSharedKeySize = LatentAttention::kSharedKeySize;
inline constexpr int kHeadSize = LatentAttention::kHeadSize;
inline constexpr int kCachedValues = LatentAttention::cached_values();
inline constexpr int kQuerySize = kHeadSize + kSharedKeySize;
inline constexpr int kRotaryPairs = kSharedKeySize / 2;

size_t absorbed_workspace_bytes(int heads, const StepLimits& limits);

// Appends and attends without expanding the cache, for a batch of up to most_split_tokens().
void attend_absorbed(const LatentAttentionArgs& args, const Batch& batch, const AttentionMask& mask,
                     cudaStream_t stream);

// The channels of a key or a query that RoPE may turn, held by a warp. Each lane has two neighbours.
class RotaryPart {
 public:
  static_assert(kSharedKeySize == 2 * kWarpSize);

  RotaryPart() = default;
  __device__ explicit RotaryPart(const bf16* from) : word_(reinterpret_cast<const uint32_t*>(from)[lane_index()]) {}

  __device__ void rotate(const float* frequencies, int position) {
    constexpr int kHalfWarp = kWarpSize / 2;
    float2 mine = unpack_bf16(word_);
    float2 partners = unpack_bf16(__shfl_xor_sync(kAllLanes, word_, kHalfWarp));
    const int pair = 2 * (lane_index() % kHalfWarp);
    const int turn = lane_index() < kHalfWarp ? position : -position;  // Exchanging a pair's roles reverses the angle.
    Rotation::at(turn, frequencies[pair]).apply(mine.x, partners.x);
    Rotation::at(turn, frequencies[pair + 1]).apply(mine.y, partners.y);
    word_ = pack_bf16(mine.x, mine.y);
  }

  __device__ bool is_nan() const { return isnan(unpack_bf16(word_).x); }  // This lane's first.

  __device__ void store(bf16* to) const { reinterpret_cast<uint32_t*>(to)[lane_index()] = word_; }

 private:
  uint32_t word_ = 0;
};

// One token's c | r, held by a warp.
class Latent {
 public:
  using Normalizer = PieceNorm<kWarpSize>;

  __device__ static Normalizer normalizer(const Norm& norm) { return {norm, column(0), column(1)}; }

  __device__ explicit Latent(const bf16* from)
      : pieces_{load_piece(from + column(0)), load_piece(from + column(1))}, shared_key_(from + kLatentSize) {}

  __device__ void normalize(const Normalizer& norm) {
    Floats latent[] = {Floats::of(pieces_[0]), Floats::of(pieces_[1])};
    norm.apply(latent);
    // A NaN key spoils all that see it. A NaN value would also spoil the tokens before it, which weigh it with zero.
    const bool is_spoiled = shared_key_.is_nan();
    pieces_[0] = is_spoiled ? uint4{} : latent[0].rounded();
    pieces_[1] = is_spoiled ? uint4{} : latent[1].rounded();
  }

  __device__ void rotate(const float* frequencies, int position) { shared_key_.rotate(frequencies, position); }

  __device__ void store(bf16* to) const {
    store_piece(to + column(0), pieces_[0]);
    store_piece(to + column(1), pieces_[1]);
    shared_key_.store(to + kLatentSize);
  }

 private:
  static_assert(kLatentSize == 2 * kWarpSize * kPieceValues);

  __device__ static int column(int piece) { return (piece * kWarpSize + lane_index()) * kPieceValues; }

  uint4 pieces_[2];
  RotaryPart shared_key_;
};

}  // namespace headrace::cuda::attention
