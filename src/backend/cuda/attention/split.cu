#include <algorithm>
#include <bit>

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/attention/split.h"

namespace headrace::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4;
constexpr unsigned kMostWays = kWarpSize / kQuad;

// A piece of the weighted sum of some parts.
struct Sum {
  Floats piece{};
  float weight = 0;
  float largest = kLowestScore;  // The weights are relative to this.

  __device__ void rebase(float to) {
    const float decay = power_of_two(largest - to);
    piece.scale(decay);
    weight *= decay;
    largest = to;
  }

  // Adds every `ways`-th part of a query, from number `part` on.
  __device__ void add(const Split& split, int query, const Parts& parts, int part, int ways, int column) {
    constexpr int kInFlight = 6;
    const int stride = ways * parts.stride;
    const unsigned result_bytes = split.value_size * sizeof(bf16);
    const auto* pieces_at = reinterpret_cast<const std::byte*>(split.values + column);
    unsigned result = parts.origin + part * parts.stride;
    unsigned source = part == 0 ? query : result;
    for (int left = parts.count - part; left > 0; left -= kInFlight * ways) {
      uint4 pieces[kInFlight];
      float log_sums[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto* at = reinterpret_cast<const bf16*>(pieces_at + uint64_t{source} * result_bytes);
        pieces[i] = i * ways < left ? load_piece(at) : uint4{};
        log_sums[i] = i * ways < left ? split.log_sums[source] : -INFINITY;
        result += stride;
        source = result;
      }
      float next = largest;
#pragma unroll
      for (const float log_sum : log_sums) next = fmaxf(next, log_sum);
      rebase(next);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float part_weight = power_of_two(log_sums[i] - largest);
        weight += part_weight;
        piece.add(Floats::of(pieces[i]), part_weight);
      }
    }
  }

  __device__ void add_lane(int distance) {
    rebase(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance)));
    weight += __shfl_xor_sync(kAllLanes, weight, distance);
#pragma unroll
    for (float& value : piece.values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
};

// The grid runs over tokens and their output. Four neighbouring pieces of it are merged by 2^log_ways quads of a warp,
// each of which takes some of the parts. A chain of latencies, so nothing after the wait divides.
template <bool kLoops>
__global__ void __launch_bounds__(kThreads, kLoops ? 3 : 4)
    merge_kernel(const Split split, const Batch batch, const Merged to, int log_ways, int log_value_size) {
  let_next_kernel_start();
  int index = static_cast<int>(blockIdx.x);
  if (is_spare(batch, index)) return;
  const auto& [out, gates, starts_at_span] = to;
  const int ways = 1 << log_ways;
  const int quad = static_cast<int>((blockIdx.y * kThreads + threadIdx.x) / kQuad);
  const int way = quad & (ways - 1);
  const int column = ((quad >> log_ways) * kQuad + lane_index() % kQuad) * kPieceValues;
  const int head = column >> log_value_size;
  const bool exists = head < split.kv_heads * split.group;
  int query = exists ? split.first_query(head / split.group, index) + head % split.group : 0;
  asm volatile("" : "+r"(query));
  wait_for_earlier_kernels();

  Parts parts = split.parts[query];
  const TokenSpan span = *split.span;
  while (true) {
    if (!exists) parts.count = 0;
    const bool stores = parts.count > 0 && way == 0;
    const int token = (starts_at_span ? 0 : span.first) + index;
    const uint4 gate = stores && gates.data != nullptr ? load_piece(gates[token] + column) : uint4{};
    Sum sum;
    sum.add(split, query, parts, way, ways, column & (split.value_size - 1));
#pragma unroll 1
    for (int distance = kQuad; distance < kQuad * ways; distance *= 2) sum.add_lane(distance);
    sum.piece.scale(__fdividef(1, sum.weight));
    const uint4 piece = transpose_in_quad(sum.piece.rounded());
    if (stores) store_piece(out[token] + column, gates.data != nullptr ? gated(piece, gate) : piece);
    index += static_cast<int>(gridDim.x);
    if (!kLoops || index >= span.count) return;
    query += static_cast<int>(gridDim.x) * split.group;
    parts = split.parts[query];
  }
}

// Blocks start early, wherever the attention has finished. If they are few, they must not crowd the first
// multiprocessors to come free, whose bandwidth would then bound the merge. Unused shared memory keeps them apart.
size_t spacing_bytes(dim3 grid) {
  const bool is_small = 2 * grid.x * grid.y <= static_cast<unsigned>(multiprocessor_count());
  return is_small ? kMaxSharedBytes / 2 + 1024 : 0;
}

}  // namespace

void merge_parts(const Split& split, const Batch& batch, const Merged& to, cudaStream_t stream) {
  constexpr unsigned kRowsThatFillTheDevice = 16;  // Fewer rows have more parts each, and leave room for more ways.
  constexpr int kTilesLikeARow = 4;
  const unsigned rows = std::max(batch.rows.count, split.query_tiles(split.tokens) / kTilesLikeARow);
  const unsigned ways = std::clamp(kRowsThatFillTheDevice / std::bit_ceil(rows), 1U, kMostWays);
  const int threads = round_up<int>(split.kv_heads * split.group * split.value_size / kPieceValues * ways, kWarpSize);
  const dim3 grid(batch.grid_tokens(), ceil_div(threads, kThreads));
  launch(batch.grid_tokens() < split.tokens ? merge_kernel<true> : merge_kernel<false>,
         {grid, std::min(threads, kThreads), spacing_bytes(grid)}, stream, split, batch, to, std::countr_zero(ways),
         std::countr_zero<unsigned>(split.value_size));
}

}  // namespace headrace::cuda::attention
