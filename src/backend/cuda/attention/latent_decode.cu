// Latent attention for one token a row. `expand` is absorbed: its key half turns each query into a latent, all heads
// attend to the cached latents as they are, and its value half expands the result.
//
// Both products keep their weights in registers, loaded while earlier kernels run, and go through the rows 16 at a
// time. With few rows they take only half of the multiprocessors, so that their neighbours in the chain can start
// early.
#include <algorithm>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/latent.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerHead = 2;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMmaRows = 16;

__device__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ const bf16* expand_row(const LatentAttentionArgs& args, int head, int row) {
  return static_cast<const bf16*>(args.expand.data) + (head * 2 * kHeadSize + row) * kLatentSize;
}

// A warp's weights, from 128 inputs to 32 outputs.
//
// Both are renumbered so that lane t of each four loads and stores whole pieces: of each 32 inputs it holds the t-th
// piece, and column g of product j is output 4 g + j.
class WarpWeights {
 public:
  static constexpr int kInputs = 128;
  static constexpr int kOutputs = 32;

  // Where this lane's piece lies in each 32 inputs, and in the outputs.
  __device__ static int column() { return lane_index() % 4 * kPieceValues; }

  // Which of 16 rows this lane works on.
  __device__ static int row(int half) { return lane_index() / 4 + 8 * half; }

  __device__ static WarpWeights with_outputs_as_rows(const bf16* corner) {
    const bf16* mine = corner + lane_index() / 4 * kProducts * kLatentSize + column();
    WarpWeights weights;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < kProducts; ++j) weights.pieces_[step][j] = load_piece(mine + j * kLatentSize + 32 * step);
    }
    return weights;
  }

  __device__ static WarpWeights with_inputs_as_rows(const bf16* corner) {
    const bf16* mine = corner + column() * kLatentSize + lane_index() / 4 * kProducts;
    WarpWeights weights;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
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
        weights.pieces_[step][j] = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
    return weights;
  }

  // Computes this lane's piece of the outputs for row(0) and row(1) of `in`, which has `rows` rows.
  __device__ void multiply(PerToken<const bf16> in, int rows, Floats (&out)[2]) const {
    uint4 a[kSteps][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        a[step][half] = row(half) < rows ? load_piece(in[row(half)] + 32 * step + column()) : uint4{};
      }
    }
    float d[kProducts][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto& [upper, lower] = a[step];
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        const uint4& b = pieces_[step][j];
        mma_bf16(d[j], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma_bf16(d[j], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      out[0].values[i] = d[i % kProducts][i / kProducts];
      out[1].values[i] = d[i % kProducts][i / kProducts + 2];
    }
  }

 private:
  static constexpr int kSteps = kInputs / 32;
  static constexpr int kProducts = kOutputs / 8;
  static_assert(kBlocksPerHead * kWarps * kInputs * kOutputs == kHeadSize * kLatentSize);

  uint4 pieces_[kSteps][kProducts];
};

// Each of a head's warps computes 32 columns of its absorbed queries. Of every 16 rows it also takes one, and rotates
// the part of that query that meets r.
template <bool kRotates>
__device__ void absorb(const LatentAttentionArgs& args, const Rows& rows, int head, int warp, PerToken<bf16> absorbed) {
  static_assert(kBlocksPerHead * kWarps == kMmaRows);
  const int first_column = warp * WarpWeights::kOutputs;
  const auto weights = WarpWeights::with_inputs_as_rows(expand_row(args, head, 0) + first_column);
  wait_for_earlier_kernels();

  for (int first = blockIdx.y * kMmaRows; first < rows.count; first += gridDim.y * kMmaRows) {
    const int count = rows.count - first;
    const PerToken<const bf16> queries{args.queries[first] + head * kQuerySize, args.queries.stride};
    const PerToken<bf16> to{absorbed[first] + head * kCachedValues, absorbed.stride};
    RotaryPart rotary = warp < count ? RotaryPart(queries[warp] + kHeadSize) : RotaryPart();
    const int position = kRotates && warp < count ? rows.rows[first + warp].position : 0;
    Floats products[2];
    weights.multiply(queries, count, products);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = WarpWeights::row(half);
      if (row < count) store_piece(to[row] + first_column + WarpWeights::column(), products[half].rounded());
    }
    if (warp >= count) continue;
    if constexpr (kRotates) rotary.rotate(args.frequencies, position);
    rotary.store(to[warp] + kLatentSize);
  }
}

// A warp appends a row's new latent.
template <bool kRotates>
__device__ void append(const LatentAttentionArgs& args, const Rows& rows, int index) {
  if (index >= rows.count || rows.rows[index].token_count == 0) return;
  const DeviceRow& row = rows.rows[index];
  const auto norm = Latent::normalizer(args.latent_norm);
  bf16* to = cached_token(args.cache, rows.pages + row.kv_pages, row.position, kCachedValues);
  wait_for_earlier_kernels();
  Latent latent(args.compressed[index]);
  latent.normalize(norm);
  if constexpr (kRotates) latent.rotate(args.frequencies, row.position);
  latent.store(to);
}

template <bool kRotates>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    absorb_and_append_kernel(const LatentAttentionArgs args, const Rows rows, const PerToken<bf16> absorbed) {
  let_next_kernel_start();
  const int block = static_cast<int>(blockIdx.x);
  const int appending_block = block - args.heads * kBlocksPerHead;
  if (appending_block < 0) {
    absorb<kRotates>(args, rows, block / kBlocksPerHead, block % kBlocksPerHead * kWarps + warp_index(), absorbed);
  } else {
    append<kRotates>(args, rows, (appending_block * gridDim.y + blockIdx.y) * kWarps + warp_index());
  }
}

// A block computes half of one head's output. Each warp takes a quarter of the latent, and the block sums the quarters.
template <bool kGates>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    expand_kernel(const LatentAttentionArgs args, const Rows rows, const PerToken<const bf16> latents) {
  constexpr int kQuarters = kLatentSize / WarpWeights::kInputs;
  constexpr int kRowPieces = kHeadSize / kBlocksPerHead / kPieceValues;
  __shared__ Floats quarters[kQuarters][kMmaRows][kRowPieces];
  let_next_kernel_start();
  const int head = static_cast<int>(blockIdx.x / kBlocksPerHead);
  const int block_output = static_cast<int>(blockIdx.x % kBlocksPerHead) * kRowPieces * kPieceValues;
  const int warp_output = warp_index() / kQuarters * WarpWeights::kOutputs;
  const int quarter = warp_index() % kQuarters;
  const int first_input = quarter * WarpWeights::kInputs;
  const auto weights =
      WarpWeights::with_outputs_as_rows(expand_row(args, head, kHeadSize + block_output + warp_output) + first_input);
  const int summed_row = static_cast<int>(threadIdx.x / kRowPieces);
  const int summed_piece = static_cast<int>(threadIdx.x % kRowPieces);
  const int column = head * kHeadSize + block_output + summed_piece * kPieceValues;
  wait_for_earlier_kernels();

  for (int first = blockIdx.y * kMmaRows; first < rows.count; first += gridDim.y * kMmaRows) {
    const int count = min(rows.count - first, kMmaRows);
    const bool sums = summed_row < count && rows.rows[first + summed_row].token_count > 0;
    const uint4 gate = kGates && summed_row < count ? load_piece(args.gates[first + summed_row] + column) : uint4{};
    Floats products[2];
    weights.multiply({latents[first] + head * kLatentSize + first_input, latents.stride}, count, products);
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = WarpWeights::row(half);
      if (row < count) quarters[quarter][row][(warp_output + WarpWeights::column()) / kPieceValues] = products[half];
    }
    __syncthreads();
    if (!sums) continue;
    Floats sum{};
#pragma unroll
    for (const auto& part : quarters) sum.add(part[summed_row][summed_piece]);
    store_piece(args.out[first + summed_row] + column, kGates ? gated(sum.rounded(), gate) : sum.rounded());
  }
}

// The products' grid, with `other_blocks` more. It has further layers, for other rows, while all can run at once.
dim3 product_grid(int heads, int rows, int other_blocks) {
  const int room = kBlocksPerMultiprocessor * multiprocessor_count() - other_blocks;
  const int layers = std::clamp(room / (heads * kBlocksPerHead), 1, ceil_div(rows, kMmaRows));
  return dim3(heads * kBlocksPerHead + ceil_div(other_blocks, layers), layers);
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
  PerToken<bf16> latents;  // The absorbed queries, [heads][kCachedValues]; later the results, [heads][kLatentSize].
  Split split;

  Workspace(Carver& carver, int heads, int rows)
      : latents{carver.take<bf16>(int64_t{rows} * heads * kCachedValues), heads * kCachedValues},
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
  const CachedLatents cache{{args.cache, kCachedValues}, args.cache.arena.page_tokens};

  launch(args.frequencies != nullptr ? absorb_and_append_kernel<true> : absorb_and_append_kernel<false>,
         {product_grid(args.heads, rows.count, ceil_div(rows.count, kWarps)), kThreads}, stream, args, rows,
         workspace.latents);
  launch_decode(cache, workspace.latents.data, rows, /*chunked=*/false, workspace.split, args.scale, stream);
  merge_parts(workspace.split, rows, {}, workspace.latents, stream);
  launch(args.gates.data != nullptr ? expand_kernel<true> : expand_kernel<false>,
         {product_grid(args.heads, rows.count, 0), kThreads}, stream, args, rows, workspace.latents);
}

}  // namespace headrace::cuda
