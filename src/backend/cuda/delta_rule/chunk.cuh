// Prefill cuts each row into chunks of 16 tokens. With S the state before a chunk, and a(s, t] the product of the
// decay factors of the tokens after s up to t, the recurrence within the chunk unrolls to
//
//   u_t = beta_t (v_t - S (k_t a(start, t]) - sum over s < t of (k_t . k_s a(s, t]) u_s)
//   o_t = S (q_t a(start, t]) + sum over s <= t of (q_t . k_s a(s, t]) u_s
//   S'  = S diag a(start, end] + sum over s of u_s (k_s a(s, end])^T
//
// After `plan`, three kernels share the work, and hand each other a ChunkRecord for every chunk and head:
//
//   prepare   all chunks at once: whatever does not depend on S, the solution of the first line for u included
//   recur     chunk after chunk: four small matrix products
//   finish    all chunks at once, or behind `recur` if that leaves room: the outputs, in the engine with their norm
//
// Decays are only ever multiplied, never divided or summed as logarithms, so no rate overflows or cancels. Queries and
// keys stay as the convolution left them, and their norms are applied as scales of tokens, which lets `prepare` stream
// over the channels. u is kept times its key's scale.
//
// In `prepare` and `finish` a warp takes a chunk, 32 channels (a group) at a time. Quad p holds the pair of tokens 2 p
// and 2 p + 1, and each of its lanes 8 consecutive channels. So in every tensor-core tile the even tokens come first.
#pragma once

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/numerics.cuh"

namespace headrace::cuda::delta_rule {

inline constexpr int kChunkTokens = 16;
inline constexpr int kPairs = kChunkTokens / 2;
inline constexpr int kLaneChannels = 8;
inline constexpr int kGroupChannels = 4 * kLaneChannels;
inline constexpr int kGroups = kHeadSize / kGroupChannels;

// k_t a(start, t], q_t a(start, t] and k_s a(s, end].
enum Decayed { kKeySinceStart, kQuerySinceStart, kKeyUntilEnd, kDecayedKinds };

// [t][s]: from u to o, and from v - S k to u.
enum TokenMatrix { kScores, kSolution };

// What every value's recurrence needs.
struct Transition {
  OperandBlock decayed[kGroups][kDecayedKinds][2];  // The even tokens, and the odd.
  OperandBlock token_matrices[2];                   // The rows of the even and of the odd t.
  float decay[kHeadSize];                           // a(start, end]
  float key_scales[2][kPairs];
  float query_scales[2][kPairs];

  // The lane's two entries of a matrix, for the even or odd t and the even or odd s: one register of a B fragment.
  __device__ uint32_t& entries(TokenMatrix matrix, int t, int s) {
    uint4& piece = token_matrices[t].at(threadIdx.x % kWarpSize / 4, 2 * matrix + s);
    return reinterpret_cast<uint32_t*>(&piece)[threadIdx.x % 4];
  }
};

// Half of a head's values by the chunk's tokens, as four warps' BF16 A fragments. See channel_of() for the order.
struct ValueHalf {
  uint4 fragments[4][kWarpSize];
};

struct alignas(128) ChunkRecord {
  Transition transition;
  ValueHalf values[2];  // `recur` replaces v by o, which still lacks its query's scale.

  // Fragment `index` of the two that a group has.
  __device__ uint4& value_fragment(int group, int index) {
    return values[group / 2].fragments[group % 2 * 2 + index][threadIdx.x % kWarpSize];
  }
};

// The channel at `index` of one of a head's sixteen 8-wide tiles. In this order, the two columns that a lane holds of
// each of a group's four tiles are its 8 consecutive channels.
__device__ inline int channel_of(int tile, int index) {
  return tile / 4 * kGroupChannels + index / 2 * kLaneChannels + tile % 4 * 2 + index % 2;
}

__device__ inline unsigned own_pair() { return threadIdx.x % kWarpSize / 4; }
__device__ inline unsigned quad_lane() { return threadIdx.x % 4; }
__device__ inline unsigned lane_channel(int group) { return group * kGroupChannels + quad_lane() * kLaneChannels; }

// A lane's share of a group: [token of the pair][channel].
using LaneValues = float[2][kLaneChannels];

__device__ inline uint4 pack_channels(const float (&x)[kLaneChannels]) {
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

__device__ inline float unpack_channel(const uint4& packed, int channel) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
  const float2 pair = unpack_bf16(words[channel / 2]);
  return channel % 2 == 0 ? pair.x : pair.y;
}

__device__ inline void unpack_channels(uint4 packed, Type type, float (&x)[kLaneChannels]) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(words[i], type);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

__device__ inline uint4 transpose_blocks(uint4 blocks) {
  return {transpose_8x8(blocks.x), transpose_8x8(blocks.y), transpose_8x8(blocks.z), transpose_8x8(blocks.w)};
}

__device__ inline void store_values(ChunkRecord& record, int group, uint4 even, uint4 odd) {
  record.value_fragment(group, 0) = transpose_blocks({even.x, even.y, odd.x, odd.y});
  record.value_fragment(group, 1) = transpose_blocks({even.z, even.w, odd.z, odd.w});
}

// Undoes store_values() for all groups. Every load is issued before the first is used.
__device__ inline void load_outputs(ChunkRecord& record, uint4 (&outputs)[kGroups][2]) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int i = 0; i < 2; ++i) outputs[group][i] = record.value_fragment(group, i);
  }
#pragma unroll
  for (auto& pair : outputs) {
    const uint4 low = transpose_blocks(pair[0]);
    const uint4 high = transpose_blocks(pair[1]);
    pair[0] = {low.x, low.y, high.x, high.y};
    pair[1] = {low.z, low.w, high.z, high.w};
  }
}

}  // namespace headrace::cuda::delta_rule
