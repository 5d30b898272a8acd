// Prefill cuts each row into chunks of 16 tokens. With S the state before a chunk, and a(s, t] the product of the
// decay factors of the tokens after s up to t, the recurrence within the chunk unrolls to
//
//   u_t = beta_t (v_t - S (k_t a(start, t]) - sum over s < t of (k_t . k_s a(s, t]) u_s)
//   o_t = S (q_t a(start, t]) + sum over s <= t of (q_t . k_s a(s, t]) u_s
//   S'  = S diag a(start, end] + sum over s of u_s (k_s a(s, end])^T
//
// Three kernels share the work, and hand each other a Record for every chunk and head:
//
//   prepare   all chunks at once: whatever does not depend on S, the solution of the first line for u included
//   recur     chunk after chunk: four small matrix products
//   finish    all chunks at once: the gated norm
//
// Decays are only ever multiplied, never divided or summed as logarithms, so no rate overflows or cancels. Queries and
// keys stay as the convolution left them, and their norms are applied as scales of tokens, which lets `prepare` stream
// over the channels. u is kept times its key's scale.
//
// In `prepare` and `finish` a warp takes a chunk, 32 channels (a group) at a time. Quad p holds the pair of tokens 2 p
// and 2 p + 1, and each of its lanes 8 consecutive channels. So in every tensor-core tile the even tokens come first.
#pragma once

#include <algorithm>

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/mixer.cuh"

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

struct alignas(128) Record {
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

struct Chunk {
  const DeviceRow* row;
  int first;  // Among the row's tokens.
  int count;  // At most 0 if there is no such chunk.

  // Among the step's tokens. The last token stands in for those past the end, so that no other row's is ever read.
  __device__ int token(int index) const { return row->first_token + first + min(index, count - 1); }
};

// Chunks are numbered without a table: leaving one spare number for each row makes room for its ragged end.
struct Records {
  Record* data;
  int heads;
  int chunks;

  HEADRACE_PORTABLE static int first_chunk(int first_token, int row) { return first_token / kChunkTokens + row; }

  __device__ Record& at(int chunk, int head) const { return data[int64_t{chunk} * heads + head]; }
};

__device__ inline Chunk find_chunk(const Rows& rows, int chunk) {
  const auto start = [&](int row) { return Records::first_chunk(rows.rows[row].first_token, row); };
  int row = 0;
  for (int end = rows.count; end - row > 1;) {
    const int middle = (row + end) / 2;
    (start(middle) <= chunk ? row : end) = middle;
  }
  const int first = (chunk - start(row)) * kChunkTokens;
  return {&rows.rows[row], first, first < 0 ? 0 : min(rows.rows[row].token_count - first, kChunkTokens)};
}

// A grid of (heads, shares) blocks that is resident all at once. Its warps take a head's chunks in turn.
inline dim3 chunk_grid(const Records& records, int warps, int blocks_per_multiprocessor) {
  const int resident = std::max(1, multiprocessor_count() * blocks_per_multiprocessor / records.heads);
  return dim3(records.heads, std::min(resident, ceil_div(records.chunks, warps)));
}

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

__device__ inline uint4 transpose_blocks(uint4 blocks) {
  return {transpose_8x8(blocks.x), transpose_8x8(blocks.y), transpose_8x8(blocks.z), transpose_8x8(blocks.w)};
}

__device__ inline void store_values(Record& record, int group, uint4 even, uint4 odd) {
  record.value_fragment(group, 0) = transpose_blocks({even.x, even.y, odd.x, odd.y});
  record.value_fragment(group, 1) = transpose_blocks({even.z, even.w, odd.z, odd.w});
}

// Adds to a 16 x 8 tile the dot products of two rows and one column from each quad, whose lanes give 8 terms each.
__device__ inline void add_dot_products(float (&tile)[4], uint4 even_row, uint4 odd_row, uint4 column) {
  mma_bf16(tile, {even_row.x, odd_row.x, even_row.y, odd_row.y}, column.x, column.y);
  mma_bf16(tile, {even_row.z, odd_row.z, even_row.w, odd_row.w}, column.z, column.w);
}

// A head's low-rank up projection, in shared memory in the order in which lanes read it.
class UpProjection {
 public:
  // By the whole block, which must then synchronise.
  __device__ void load(const bf16* weights, int head) {
    const int lane = threadIdx.x % kWarpSize;
    for (int tile = threadIdx.x / kWarpSize; tile < kTiles; tile += blockDim.x / kWarpSize) {
      const auto row = RankFragment::load(weights + (head * kHeadSize + channel_of(tile, lane / 4)) * kHeadSize);
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) pieces_[tile][i][lane] = row.pieces[i];
    }
  }

  __device__ void apply(const RankFragment (&tokens)[2], int group, LaneValues& result) const {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) {
        add_dot_products(sums, tokens[0].pieces[i], tokens[1].pieces[i],
                         pieces_[4 * group + tile][i][threadIdx.x % kWarpSize]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) result[i / 2][2 * tile + i % 2] = sums[i];
    }
  }

 private:
  static constexpr int kTiles = kHeadSize / 8;

  uint4 pieces_[kTiles][RankFragment::kPieces][kWarpSize];
};

void prepare_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream);
void recur_over_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream);
void finish_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream);

}  // namespace headrace::cuda::delta_rule
