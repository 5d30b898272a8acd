// Latent attention for one token a row. `expand` is absorbed: its key half turns each query into a latent, all heads
// attend to the cached latents as they are, and its value half expands the result.
#include <algorithm>
#include <bit>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/latent.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMmaRows = 16;
constexpr int kDeepSteps = kHeadSize / 32;

// d += a b over 32 of the inner dimension, of which lane t of each four holds the t-th piece: for rows g and g + 8 of a
// and for column g of b, where g = lane / 4. The order along that dimension is not mma's, but it is the same on both
// sides.
__device__ void deep_mma(float (&d)[4], uint4 upper, uint4 lower, uint4 b) {
  mma_bf16(d, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma_bf16(d, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

__device__ const bf16* expand_row(const LatentAttentionArgs& args, int head, int row) {
  return static_cast<const bf16*>(args.expand.data) + (head * 2 * kHeadSize + row) * kLatentSize;
}

// One warp's columns of a head's key weights. Column g of product j is the warp's column 4 g + j, so that a lane loads
// four neighbouring weights and ends up with eight neighbouring results.
struct KeyWeights {
  static constexpr int kProducts = 4;
  static constexpr int kColumns = 8 * kProducts;

  uint4 operands[kDeepSteps][kProducts];

  __device__ explicit KeyWeights(const bf16* corner) {
    const bf16* mine = corner + lane_index() % 4 * kPieceValues * kLatentSize + lane_index() / 4 * kProducts;
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
      uint2 rows[kPieceValues];
#pragma unroll
      for (int i = 0; i < kPieceValues; ++i) {
        rows[i] = *reinterpret_cast<const uint2*>(mine + (32 * step + i) * kLatentSize);
      }
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        const auto pair = [&](int i) {
          const unsigned halves = j % 2 == 0 ? 0x5410 : 0x7632;
          return j < 2 ? __byte_perm(rows[i].x, rows[i + 1].x, halves) : __byte_perm(rows[i].y, rows[i + 1].y, halves);
        };
        operands[step][j] = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }
};

constexpr int kAbsorbBlocksPerHead = kLatentSize / KeyWeights::kColumns / kWarps;

// A warp computes 32 columns of one head's absorbed queries, for 16 rows at a time. The head's first warps also copy
// the part of the query that meets r.
__device__ void absorb(const LatentAttentionArgs& args, int rows, int head, int first_column, bf16* absorbed) {
  const KeyWeights weights(expand_row(args, head, 0) + first_column);
  const int in_piece = lane_index() % 4 * kPieceValues;
  const int column = first_column + in_piece;
  wait_for_earlier_kernels();

  for (int first = blockIdx.y * kMmaRows; first < rows; first += gridDim.y * kMmaRows) {
    uint4 queries[2][kDeepSteps] = {};
    uint4 shared_parts[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + lane_index() / 4 + 8 * half;
      if (row >= rows) continue;
      const bf16* query = args.queries[row] + head * kQuerySize;
#pragma unroll
      for (int step = 0; step < kDeepSteps; ++step) queries[half][step] = load_piece(query + 32 * step + in_piece);
      if (column < kSharedKeySize) shared_parts[half] = load_piece(query + kHeadSize + column);
    }

    float d[KeyWeights::kProducts][4] = {};
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
#pragma unroll
      for (int j = 0; j < KeyWeights::kProducts; ++j) {
        deep_mma(d[j], queries[0][step], queries[1][step], weights.operands[step][j]);
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + lane_index() / 4 + 8 * half;
      if (row >= rows) continue;
      Floats piece;
#pragma unroll
      for (int i = 0; i < kPieceValues; ++i) piece.values[i] = d[i % 4][2 * half + i / 4];
      bf16* to = absorbed + (int64_t{row} * args.heads + head) * kCachedValues + column;
      store_piece(to, piece.rounded());
      if (column < kSharedKeySize) store_piece(to + kLatentSize, shared_parts[half]);
    }
  }
}

// A warp normalises a row's new latent and appends it.
__device__ void append(const LatentAttentionArgs& args, const Rows& rows, int index) {
  if (index >= rows.count || rows.rows[index].token_count == 0) return;
  const DeviceRow& row = rows.rows[index];
  const LatentNorm norm(args.latent_norm);
  bf16* to = cached_token(args.cache, rows.pages + row.kv_pages, row.position, kCachedValues);
  wait_for_earlier_kernels();
  Latent latent(args.compressed[index]);
  latent.apply(norm);
  latent.store(to);
}

// With few rows it takes only half of the multiprocessors, so that the attention's blocks can start on the others.
__global__ void __launch_bounds__(kThreads, 2)
    absorb_and_append_kernel(const LatentAttentionArgs args, const Rows rows, bf16* absorbed) {
  let_next_kernel_start();
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int block = static_cast<int>(blockIdx.x);
  const int appending_block = block - args.heads * kAbsorbBlocksPerHead;
  if (appending_block < 0) {
    const int first_column = (block % kAbsorbBlocksPerHead * kWarps + warp) * KeyWeights::kColumns;
    absorb(args, rows.count, block / kAbsorbBlocksPerHead, first_column, absorbed);
  } else {
    append(args, rows, (appending_block * gridDim.y + blockIdx.y) * kWarps + warp);
  }
}

// A cached token is the key, and its first kLatentSize values are the value.
struct CachedLatents {
  static constexpr int kKeySize = kCachedValues;
  static constexpr int kValueSize = kLatentSize;
  static constexpr int kWarpgroups = 2;
  static constexpr int kStages = 2;

  struct Stage {
    Tile<kDecodeKeys, kCachedValues> latents;

    __device__ const auto& keys() const { return latents; }
    __device__ const auto& values() const { return latents; }
  };

  TileMap<kDecodeKeys, kCachedValues> map;
  int page_tokens;

  __device__ void prefetch() const { map.prefetch(); }

  __device__ void load(Stage& stage, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&stage, barrier, run.in_page(page_tokens, 0), CachePolicy::kEvictFirst);
  }
};

// A cluster merges one head's parts and expands them. Each of its blocks takes a quarter of the latent, so that neither
// parts nor weights are read twice, and at the end sums a quarter of the output over all four.
//
// Half a warp merges into one of the product's 16 rows, here called slots. With few rows each has several slots, its
// `ways`, which are weighed against one another only after the product.
class Expansion {
 public:
  static constexpr int kCluster = kLatentSize / kHeadSize;
  static constexpr int kLanes = kHeadSize / kPieceValues;  // For a slot.
  static constexpr int kPairs = kHeadSize / kCluster / 2;  // Of outputs, that a block sums.

  struct Shared {
    alignas(16) bf16 merged[kMmaRows][kHeadSize + 32];  // Padded, to spread the rows over the banks.
    float log_sums[kMmaRows];
    float2 products[kCluster][kPairs][kMmaRows];
  };

  __device__ Expansion(Shared& shared, const LatentAttentionArgs& args, int head) : shared_(shared) {
    const bf16* mine = expand_row(args, head, kHeadSize + warp() * 16 + lane_index() / 4) + cluster_rank() * kHeadSize +
                       lane_index() % 4 * kPieceValues;
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
#pragma unroll
      for (int j = 0; j < 2; ++j) weights_[step][j] = load_piece(mine + 8 * j * kLatentSize + 32 * step);
    }
  }

  __device__ static int merging_slot() { return static_cast<int>(threadIdx.x) / kLanes; }

  __device__ void merge(const Split& split, const Parts& parts, int ways) {
    const int column = lane_index() % kLanes * kPieceValues;
    const Merged merged = split.merge(parts, cluster_rank() * kHeadSize + column, merging_slot() % ways, ways);
    store_piece(&shared_.merged[merging_slot()][column], merged.values.rounded());
    if (column == 0) shared_.log_sums[merging_slot()] = merged.log_sum;
  }

  // Each warp computes 16 outputs, and sends them to the block that sums them.
  __device__ void multiply() {
    const int slot = lane_index() / 4;
    float d[2][4] = {};
#pragma unroll
    for (int step = 0; step < kDeepSteps; ++step) {
      const int column = 32 * step + lane_index() % 4 * kPieceValues;
      const uint4 upper = load_piece(&shared_.merged[slot][column]);
      const uint4 lower = load_piece(&shared_.merged[slot + 8][column]);
#pragma unroll
      for (int j = 0; j < 2; ++j) deep_mma(d[j], upper, lower, weights_[step][j]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int pair = warp() * 8 + 4 * j + lane_index() % 4;
      float2* to = shared_.products[cluster_rank()][pair % kPairs];
      store_in_cluster(to + slot, pair / kPairs, {d[j][0], d[j][1]});
      store_in_cluster(to + slot + 8, pair / kPairs, {d[j][2], d[j][3]});
    }
  }

  // `out` starts at the head's output for the first slot's row. Rows without parts are not written.
  __device__ void store(PerToken<bf16> out, int ways) const {
    const int slot = lane_index() % kMmaRows;
    const int pair = static_cast<int>(threadIdx.x) / kMmaRows;
    const float log_sum = shared_.log_sums[slot];
    float largest = fmaxf(log_sum, kLowestScore);
    for (int offset = 1; offset < ways; offset *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, offset));
    }
    float weight = power_of_two(log_sum - largest);
    float2 sum{};
#pragma unroll
    for (const auto& products : shared_.products) {
      sum.x += weight * products[pair][slot].x;
      sum.y += weight * products[pair][slot].y;
    }
    for (int offset = 1; offset < ways; offset *= 2) {
      weight += __shfl_xor_sync(kAllLanes, weight, offset);
      sum.x += __shfl_xor_sync(kAllLanes, sum.x, offset);
      sum.y += __shfl_xor_sync(kAllLanes, sum.y, offset);
    }
    if (slot % ways != 0 || weight == 0) return;
    reinterpret_cast<uint32_t*>(out[slot / ways])[cluster_rank() * kPairs + pair] =
        pack_bf16(__fdividef(sum.x, weight), __fdividef(sum.y, weight));
  }

 private:
  static_assert(kThreads == kMmaRows * kLanes && kThreads == kMmaRows * kPairs && kWarps * 16 == kHeadSize);

  __device__ static int warp() { return static_cast<int>(threadIdx.x) / kWarpSize; }

  Shared& shared_;
  uint4 weights_[kDeepSteps][2];
};

constexpr int kExpandBlocksPerMultiprocessor = 2;

__global__ void __launch_bounds__(kThreads, kExpandBlocksPerMultiprocessor)
    merge_and_expand_kernel(const LatentAttentionArgs args, const Rows rows, const Split split, int ways) {
  __shared__ Expansion::Shared shared;
  let_next_kernel_start();
  cluster_sync();  // Blocks may be written to only once they run.
  const int head = static_cast<int>(blockIdx.x) / Expansion::kCluster;
  Expansion expansion(shared, args, head);

  const int rows_at_once = kMmaRows / ways;
  for (int first = blockIdx.y * rows_at_once;;) {
    const Parts parts = split.parts_of<Expansion::kLanes>(rows, first + Expansion::merging_slot() / ways, head);
    wait_for_earlier_kernels();
    expansion.merge(split, parts, ways);
    __syncthreads();
    expansion.multiply();
    cluster_sync();
    expansion.store({args.out[first] + head * kHeadSize, args.out.stride}, ways);

    first += gridDim.y * rows_at_once;
    if (first >= rows.count) return;
    cluster_sync();
  }
}

struct Workspace {
  bf16* absorbed;  // [rows][heads][kCachedValues]
  Split split;

  Workspace(Carver& carver, int heads, int rows)
      : absorbed(carver.take<bf16>(int64_t{rows} * heads * kCachedValues)),
        split(Split::carve(carver, heads, 1, kLatentSize, rows)) {}
};

}  // namespace

size_t latent_decode_workspace_bytes(int heads, const StepLimits& limits) {
  Carver carver;
  const Workspace workspace(carver, heads, limits.rows);
  return carver.bytes();
}

}  // namespace attention

void latent_attention_decode(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  if (rows.count == 0) return;
  invariant(rows.count <= args.limits.rows, "the decoding rows are within the step's limits");
  Carver carver(args.workspace);
  const Workspace workspace(carver, args.heads, rows.count);
  const int row_tiles = ceil_div(rows.count, kMmaRows);

  // A block keeps its weights for many rows, so the grids grow only until they fill the device.
  const int absorb_layers = std::min(row_tiles, 4);
  const int append_blocks = ceil_div(rows.count, absorb_layers * kWarps);
  launch(absorb_and_append_kernel, {dim3(args.heads * kAbsorbBlocksPerHead + append_blocks, absorb_layers), kThreads},
         stream, args, rows, workspace.absorbed);

  const CachedLatents cache{{args.cache, kCachedValues}, args.cache.arena.page_tokens};
  launch_decode(cache, workspace.absorbed, rows, workspace.split, args.scale, stream);

  const int ways = kMmaRows / static_cast<int>(std::bit_ceil<unsigned>(std::min(rows.count, kMmaRows)));
  const dim3 grid(args.heads * Expansion::kCluster, std::min(row_tiles, kExpandBlocksPerMultiprocessor));
  launch(merge_and_expand_kernel, {.grid = grid, .block = kThreads, .cluster = Expansion::kCluster}, stream, args, rows,
         workspace.split, ways);
}

}  // namespace headrace::cuda
