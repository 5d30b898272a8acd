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

  // Adds `count` parts, whose results are `stride` apart from number `first` on.
  __device__ void add(const Split& split, int first, int stride, int count, int column) {
    constexpr int kInFlight = 6;
    const float* log_sum_at = split.log_sums + first;
    const bf16* piece_at = split.values + int64_t{first} * split.value_size + column;
    for (; count > 0; count -= kInFlight) {
      uint4 pieces[kInFlight];
      float log_sums[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        pieces[i] = i < count ? load_piece(piece_at) : uint4{};
        log_sums[i] = i < count ? *log_sum_at : -INFINITY;
        piece_at += stride * split.value_size;
        log_sum_at += stride;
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

// The grid runs over rows, their strands, and the strand's output. Four neighbouring pieces of it are merged by
// 2^log_ways quads of a warp, each of which takes some of the parts. A chain of latencies, so nothing on it divides.
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const Split split, const Rows rows, const PerToken<const bf16> gates, const PerToken<bf16> out,
                 int log_ways, int log_value_size) {
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int ways = 1 << log_ways;
  const int quad = static_cast<int>((blockIdx.z * kThreads + threadIdx.x) / kQuad);
  const int way = quad & (ways - 1);
  const int at = ((quad >> log_ways) * kQuad + lane_index() % kQuad) * kPieceValues;
  const int head = at >> log_value_size;
  const StrandHeads heads = split.heads_of(static_cast<int>(blockIdx.y));
  const int tokens = rows.rows[row].token_count;
  wait_for_earlier_kernels();

  const Parts parts = split.parts[row * gridDim.y + blockIdx.y];
  const bool is_live = tokens > 0 && head < heads.count;
  const int column = heads.first * split.value_size + at;
  const bool stores = is_live && way == 0;
  const uint4 gate = stores && gates.data != nullptr ? load_piece(gates[row] + column) : uint4{};
  Sum sum;
  sum.add(split, is_live ? (parts.first_slot + way) * split.slot_heads() + head : 0, ways * split.slot_heads(),
          is_live ? (parts.count - way + ways - 1) >> log_ways : 0, at & (split.value_size - 1));
#pragma unroll 1
  for (int distance = kQuad; distance < kQuad * ways; distance *= 2) sum.add_lane(distance);
  sum.piece.scale(__fdividef(1, sum.weight));
  const uint4 piece = transpose_in_quad(sum.piece.rounded());
  if (stores) store_piece(out[row] + column, gates.data != nullptr ? gated(piece, gate) : piece);
}

// Blocks start early, wherever the attention has finished. If they are few, they must not crowd the first
// multiprocessors to come free, whose bandwidth would then bound the merge. Unused shared memory keeps them apart.
size_t spacing_bytes(dim3 grid) {
  const bool is_small = 2 * grid.x * grid.y * grid.z <= static_cast<unsigned>(multiprocessor_count());
  return is_small ? kMaxSharedBytes / 2 + 1024 : 0;
}

}  // namespace

void merge_parts(const Split& split, const Rows& rows, PerToken<const bf16> gates, PerToken<bf16> out,
                 cudaStream_t stream) {
  constexpr unsigned kRowsThatFillTheDevice = 16;  // Fewer rows have more parts each, and leave room for more ways.
  const unsigned ways = std::clamp(kRowsThatFillTheDevice / std::bit_ceil<unsigned>(rows.count), 1U, kMostWays);
  const int threads = round_up<int>(split.slot_heads() * split.value_size / kPieceValues * ways, kWarpSize);
  const dim3 grid(rows.count, split.row_strands(), ceil_div(threads, kThreads));
  launch(merge_kernel, {grid, std::min(threads, kThreads), spacing_bytes(grid)}, stream, split, rows, gates, out,
         std::countr_zero(ways), std::countr_zero<unsigned>(split.value_size));
}

}  // namespace headrace::cuda::attention
