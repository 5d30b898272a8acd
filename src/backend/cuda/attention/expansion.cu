// The last kernel of latent decoding. A cluster merges one head's parts and expands them, for some rows at a time.
// Each of its blocks takes a quarter of the latent, so that neither parts nor weights are read twice, and at the end
// sums a quarter of the output over all four.
//
// Half a warp merges into one of the product's 16 rows, here called slots. With few rows each has several slots, its
// `ways`, which are weighed against one another only after the product.
#include <algorithm>
#include <bit>

#include "backend/cuda/attention/expansion.cuh"

namespace headrace::cuda::attention {
namespace {

constexpr int kCluster = kLatentSize / kHeadSize;
constexpr int kSlotLanes = kHeadSize / kPieceValues;
constexpr int kThreads = kMmaRows * kSlotLanes;
constexpr int kPairs = kHeadSize / kCluster / 2;  // Of outputs, that a block sums.
static_assert(kThreads == kMmaRows * kPairs && kThreads / kWarpSize * 16 == kHeadSize);

__device__ int thread() { return static_cast<int>(threadIdx.x); }
__device__ int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

// A warp's weights: 16 outputs, by the block's quarter of the latent.
struct ValueWeights {
  uint4 operands[kDeepSteps][2];

  __device__ ValueWeights(const LatentAttentionArgs& args, int head) {
    const bf16* mine = expand_row(args, head, kHeadSize + warp() * 16 + lane_index() / 4) + cluster_rank() * kHeadSize +
                       lane_index() % 4 * kPieceValues;
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
#pragma unroll
      for (int j = 0; j < 2; ++j) operands[step][j] = load_piece(mine + 8 * j * kLatentSize + 32 * step);
    }
  }
};

// The shared memory of one round of 16 slots. Two alternate: no block gets two rounds ahead of another, because it
// needs the other's products.
struct Round {
  alignas(16) bf16 merged[kMmaRows][kHeadSize + 32];  // Padded, to spread the rows over the banks.
  float log_sums[kMmaRows];
  float2 products[kCluster][kPairs][kMmaRows];
  Mbarrier received;

  __device__ void merge(const Split& split, const Parts& parts, int ways) {
    const int slot = thread() / kSlotLanes;
    const int column = thread() % kSlotLanes * kPieceValues;
    const Merged result = split.merge(parts, cluster_rank() * kHeadSize + column, slot & (ways - 1), ways);
    store_piece(&merged[slot][column], result.piece);
    if (column == 0) log_sums[slot] = result.log_sum;
  }

  // Each warp sends its outputs to the block that sums them.
  __device__ void multiply(const ValueWeights& weights) {
    const int slot = lane_index() / 4;
    float d[2][4] = {};
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
      const int column = 32 * step + lane_index() % 4 * kPieceValues;
      const uint4 upper = load_piece(&merged[slot][column]);
      const uint4 lower = load_piece(&merged[slot + 8][column]);
#pragma unroll
      for (int j = 0; j < 2; ++j) deep_mma(d[j], upper, lower, weights.operands[step][j]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int pair = warp() * 8 + 4 * j + lane_index() % 4;
      float2* to = products[cluster_rank()][pair % kPairs];
      store_in_cluster(to + slot, received, pair / kPairs, {d[j][0], d[j][1]});
      store_in_cluster(to + slot + 8, received, pair / kPairs, {d[j][2], d[j][3]});
    }
  }

  // Over the lanes of one row's ways.
  template <typename Combine>
  __device__ static float over_ways(float value, int ways, const Combine& combine) {
#pragma unroll
    for (int offset = 1; offset < kMmaRows; offset *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, offset);
      if (offset < ways) value = combine(value, other);
    }
    return value;
  }

  // Waits for the products and sums them into `out`, this thread's row. A row without parts is not written.
  __device__ void store(bf16* out, int ways, uint32_t parity) {
    const auto add = [](float a, float b) { return a + b; };
    const int slot = thread() % kMmaRows;
    const int pair = thread() / kMmaRows;
    const float largest = over_ways(log_sums[slot], ways, [](float a, float b) { return fmaxf(a, b); });
    const float weight = power_of_two(log_sums[slot] - fmaxf(largest, kLowestScore));
    const float total = over_ways(weight, ways, add);
    const float share = __fdividef(weight, total);

    received.wait(parity);
    float2 sum{};
#pragma unroll
    for (const auto& from_block : products) {
      sum.x += from_block[pair][slot].x;
      sum.y += from_block[pair][slot].y;
    }
    const uint32_t result = pack_bf16(over_ways(share * sum.x, ways, add), over_ways(share * sum.y, ways, add));
    if ((slot & (ways - 1)) == 0 && total != 0)
      reinterpret_cast<uint32_t*>(out)[cluster_rank() * kPairs + pair] = result;
  }
};

// The parts of row `first_row + thread()`.
__device__ Parts find_parts(const Rows& rows, const Split& split, int head, int first_row, int end_row) {
  const int row = first_row + thread();
  if (row - lane_index() >= end_row) return {};
  const int share = split.share_of(split.tiles_before(rows, rows.count));
  const int first_tile = split.tiles_before(rows, row - lane_index()) +
                         sum_of_earlier_lanes(row < end_row ? split.row_tiles(rows, row) : 0);
  return row < end_row ? split.parts_of(rows, row, head, first_tile, share) : Parts{};
}

__global__ void __launch_bounds__(kThreads, 3)
    merge_and_expand_kernel(const LatentAttentionArgs args, const Rows rows, const Split split, int block_rows,
                            int log_ways) {
  __shared__ Round rounds[2];
  __shared__ Parts parts[kThreads];
  let_next_kernel_start();
  if (thread() == 0) {
    for (Round& round : rounds) round.received.init(1);
    Mbarrier::publish();
  }
  cluster_arrive();
  const int head = static_cast<int>(blockIdx.x) / kCluster;
  const ValueWeights weights(args, head);
  const int first_row = static_cast<int>(blockIdx.y) * block_rows;
  const int end_row = min(first_row + block_rows, rows.count);
  parts[thread()] = find_parts(rows, split, head, first_row, end_row);
  __syncthreads();
  cluster_wait();
  wait_for_earlier_kernels();

  const int ways = 1 << log_ways;
  for (int n = 0; first_row + n * kMmaRows < end_row; ++n) {
    Round& round = rounds[n % 2];
    if (thread() == 0) round.received.arrive_expecting(sizeof(round.products));
    round.merge(split, parts[n * kMmaRows + (thread() / kSlotLanes >> log_ways)], ways);
    __syncthreads();
    round.multiply(weights);
    const int row = first_row + n * kMmaRows + (thread() % kMmaRows >> log_ways);
    round.store(args.out[row] + head * kHeadSize, ways, n / 2 % 2);
  }
}

}  // namespace

void merge_and_expand(const LatentAttentionArgs& args, const Rows& rows, const Split& split, cudaStream_t stream) {
  constexpr int kLayers = 2;  // A block keeps its weights for many rows, and two layers of blocks fill the device.
  const int block_rows = std::min(round_up(ceil_div(rows.count, kLayers), kMmaRows), kThreads);
  const int log_ways = std::countr_zero(kMmaRows / std::bit_ceil<unsigned>(std::min(rows.count, kMmaRows)));
  const dim3 grid(args.heads * kCluster, ceil_div(rows.count, block_rows));
  launch(merge_and_expand_kernel, {.grid = grid, .block = kThreads, .cluster = kCluster}, stream, args, rows, split,
         block_rows, log_ways);
}

}  // namespace headrace::cuda::attention
