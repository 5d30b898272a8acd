// Latent attention for one token a row. `expand` is absorbed: its key half turns each query into a latent, all heads
// attend to the cached latents as they are, and its value half expands the result.
#include <algorithm>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/expansion.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kAbsorbBlocksPerMultiprocessor = 2;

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
__global__ void __launch_bounds__(kThreads, kAbsorbBlocksPerMultiprocessor)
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

// A block keeps its weights for many rows, so the grid grows only while all of it can run at once.
void absorb_and_append(const LatentAttentionArgs& args, const Rows& rows, bf16* absorbed, cudaStream_t stream) {
  const int absorb_blocks = args.heads * kAbsorbBlocksPerHead;
  const int append_blocks = ceil_div(rows.count, kWarps);
  const int room = kAbsorbBlocksPerMultiprocessor * multiprocessor_count() - append_blocks;
  const int layers = std::clamp(room / absorb_blocks, 1, ceil_div(rows.count, kMmaRows));
  launch(absorb_and_append_kernel, {dim3(absorb_blocks + ceil_div(append_blocks, layers), layers), kThreads}, stream,
         args, rows, absorbed);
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

  __device__ void prefetch_map() const { map.prefetch_map(); }

  __device__ void load(Stage& stage, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&stage, barrier, run.in_page(page_tokens, 0), CachePolicy::kEvictFirst);
  }
};

struct Workspace {
  bf16* absorbed;  // [rows][heads][kCachedValues]
  Split split;

  Workspace(Carver& carver, int heads, int rows)
      : absorbed(carver.take<bf16>(int64_t{rows} * heads * kCachedValues)),
        split(Split::carve(carver, heads, 1, kLatentSize, rows, multiprocessor_count())) {}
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
  absorb_and_append(args, rows, workspace.absorbed, stream);
  const CachedLatents cache{{args.cache, kCachedValues}, args.cache.arena.page_tokens};
  launch_decode(cache, workspace.absorbed, rows, workspace.split, args.scale, stream);
  merge_and_expand(args, rows, workspace.split, stream);
}

}  // namespace headrace::cuda
