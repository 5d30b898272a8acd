#include <algorithm>
#include <bit>

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/attention/split.h"

namespace headrace::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4;
constexpr int kMostWays = kWarpSize / kQuad;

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

  // Adds every `ways`-th of `count` parts from `way` on. Their results are slot_heads() apart, from number `first` on.
  __device__ void add(const Split& split, int first, int count, int column, int way, int ways) {
    constexpr int kInFlight = 6;
    for (int part = way; part < count; part += kInFlight * ways) {
      uint4 pieces[kInFlight];
      float log_sums[kInFlight];
      float next = largest;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool exists = part + i * ways < count;
        const int result = first + (part + i * ways) * split.slot_heads();
        pieces[i] = exists ? load_piece(split.values + int64_t{result} * split.value_size + column) : uint4{};
        log_sums[i] = exists ? split.log_sums[result] : -INFINITY;
        next = fmaxf(next, log_sums[i]);
      }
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

// Four neighbouring pieces of a row's output are merged by `ways` quads of a warp, each of which takes some parts.
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const Split split, const Rows rows, const PerToken<bf16> out, int ways) {
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int quad = static_cast<int>((blockIdx.y * kThreads + threadIdx.x) / kQuad);
  const int at = (quad / ways * kQuad + lane_index() % kQuad) * kPieceValues;
  const int head = at / split.value_size;
  const int strand =
      row * split.row_strands() + head / split.group * split.group_strands() + head % split.group / Split::kStrandHeads;
  const bool is_live = head < split.heads && rows.rows[row].token_count > 0;
  wait_for_earlier_kernels();

  const Parts parts = is_live ? split.parts[strand] : Parts{};
  Sum sum;
  sum.add(split, parts.first_slot * split.slot_heads() + head % split.group % Split::kStrandHeads, parts.count,
          at % split.value_size, quad % ways, ways);
#pragma unroll 1
  for (int distance = kQuad; distance < kQuad * ways; distance *= 2) sum.add_lane(distance);
  sum.piece.scale(__fdividef(1, sum.weight));
  const uint4 piece = transpose_in_quad(sum.piece.rounded());
  if (is_live && quad % ways == 0) store_piece(out[row] + at, piece);
}

}  // namespace

void merge_parts(const Split& split, const Rows& rows, PerToken<bf16> out, cudaStream_t stream) {
  constexpr unsigned kRowsThatFillTheDevice = 32;  // Fewer rows have more parts each, and leave room for more ways.
  const int ways = std::clamp<int>(kRowsThatFillTheDevice / std::bit_ceil<unsigned>(rows.count), 1, kMostWays);
  const int threads = split.heads * split.value_size / kPieceValues * ways;
  launch(merge_kernel, {dim3(rows.count, ceil_div(threads, kThreads)), kThreads}, stream, split, rows, out, ways);
}

}  // namespace headrace::cuda::attention
