// Latent attention for few tokens a row. `expand` is absorbed: its key half turns each query into a latent, all heads
// attend to the cached latents as they are, and its value half expands the result.
//
// Both products keep their weights in registers, loaded while earlier kernels run, and go through the tokens 16 at a
// time. With few tokens they take only half of the multiprocessors, so that their neighbours in the chain can start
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

// Each of a head's warps computes 32 columns of its absorbed queries. Of every 16 tokens it also takes one, and rotates
// the part of that query that meets r.
template <bool kRotates>
__device__ void absorb(const LatentAttentionArgs& args, const Batch& batch, int head, int warp,
                       PerToken<bf16> absorbed) {
  static_assert(kBlocksPerHead * kWarps == kMmaRows);
  const int first_column = warp * WarpWeights::kOutputs;
  const auto weights = WarpWeights::with_inputs_as_rows(expand_row(args, head, 0) + first_column);
  const TokenSpan span = block_span_of(batch);
  const auto position_of = [&](int index) {
    if (!kRotates || index >= span.count) return 0;
    const Place place = find_token(batch.rows, span, index);
    return place.row < batch.rows.count ? batch.rows.rows[place.row].position + place.offset : 0;
  };
  const int stride = static_cast<int>(gridDim.y) * kMmaRows;
  int first = static_cast<int>(blockIdx.y) * kMmaRows;
  int position = position_of(first + warp);
  wait_for_earlier_kernels();

  for (; first < span.count; first += stride, position = position_of(first + warp)) {
    const int count = span.count - first;
    const PerToken<const bf16> queries{args.queries[span.first + first] + head * kQuerySize, args.queries.stride};
    const PerToken<bf16> to{absorbed[first] + head * kCachedValues, absorbed.stride};
    RotaryPart rotary = warp < count ? RotaryPart(queries[warp] + kHeadSize) : RotaryPart();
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

// A warp appends the latent of the span's token number `index`, and returns whether that lives.
template <bool kRotates>
__device__ bool append(const LatentAttentionArgs& args, const Rows& rows, TokenSpan span, int index) {
  const Place place = find_token(rows, span, index);
  if (place.row == rows.count) return false;
  const DeviceRow& row = rows.rows[place.row];
  const int position = row.position + place.offset;
  const auto norm = Latent::normalizer(args.latent_norm);
  bf16* to = cached_token(args.cache, rows.pages + row.kv_pages, position, kCachedValues);
  wait_for_earlier_kernels();
  Latent latent(args.compressed[span.first + index]);
  latent.normalize(norm);
  if constexpr (kRotates) latent.rotate(args.frequencies, position);
  latent.store(to);
  return true;
}

// Lets no kernel start early, because attention reads the cache before it waits.
template <bool kRotates>
__global__ void __launch_bounds__(kThreads) append_kernel(const LatentAttentionArgs args, const Batch batch) {
  const TokenSpan span = block_span_of(batch);
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  if (index < span.count) append<kRotates>(args, batch.rows, span, index);
  wait_for_earlier_kernels();
  __threadfence();
}

template <bool kRotates>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    absorb_and_append_kernel(const LatentAttentionArgs args, const Batch batch, const PerToken<bf16> absorbed,
                             const Split split) {
  let_next_kernel_start();
  const int block = static_cast<int>(blockIdx.x);
  const int absorbing_blocks = args.heads * kBlocksPerHead;
  if (block < absorbing_blocks) {
    if (is_spare(batch, static_cast<int>(blockIdx.y) * kMmaRows)) return;
    absorb<kRotates>(args, batch, block / kBlocksPerHead, block % kBlocksPerHead * kWarps + warp_index(), absorbed);
    return;
  }
  const TokenSpan span = block_span_of(batch);
  const int warp = static_cast<int>((block - absorbing_blocks) * gridDim.y + blockIdx.y) * kWarps + warp_index();
  const int warps = static_cast<int>((gridDim.x - absorbing_blocks) * gridDim.y) * kWarps;
  for (int index = warp; index < Split::checked_tokens(span, batch.rows.count); index += warps) {
    if (append<kRotates>(args, batch.rows, span, index)) continue;
    wait_for_earlier_kernels();
    split.mark_dead(index, lane_index(), kWarpSize);
  }
  if (warp != 0) return;
  wait_for_earlier_kernels();
  *split.span = span;
}

// A block computes half of one head's output. Each warp takes a quarter of the latent, and the block sums the quarters.
template <bool kGates>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    expand_kernel(const LatentAttentionArgs args, const Batch batch, const PerToken<const bf16> latents,
                  const Parts* parts) {
  constexpr int kQuarters = kLatentSize / WarpWeights::kInputs;
  constexpr int kRowPieces = kHeadSize / kBlocksPerHead / kPieceValues;
  __shared__ Floats quarters[kQuarters][kMmaRows][kRowPieces];
  let_next_kernel_start();
  if (is_spare(batch, static_cast<int>(blockIdx.y) * kMmaRows)) return;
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
  const TokenSpan span = block_span_of(batch);
  wait_for_earlier_kernels();

  for (int first = blockIdx.y * kMmaRows; first < span.count; first += gridDim.y * kMmaRows) {
    const int count = min(span.count - first, kMmaRows);
    const int token = span.first + first + summed_row;
    const bool sums = summed_row < count && parts[(first + summed_row) * args.heads].count > 0;
    const uint4 gate = kGates && summed_row < count ? load_piece(args.gates[token] + column) : uint4{};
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
    store_piece(args.out[token] + column, kGates ? gated(sum.rounded(), gate) : sum.rounded());
  }
}

// The products' grid, with `other_blocks` more. It has further layers, for other tokens, while all can run at once.
dim3 product_grid(int heads, int tokens, int other_blocks) {
  const int room = kBlocksPerMultiprocessor * multiprocessor_count() - other_blocks;
  const int layers = std::clamp(room / (heads * kBlocksPerHead), 1, ceil_div(tokens, kMmaRows));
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

  __device__ TilePlace place_of(const Page* pages, int /*kv_head*/, KeyRange keys) const {
    return KeyRun{.pages = pages, .first = keys.first, .count = keys.count}.in_page(page_tokens, 0);
  }

  __device__ void load(Stage& stage, Mbarrier& barrier, const TilePlace& place, CachePolicy policy) const {
    map.load(&stage, barrier, place, policy);
  }
};

struct Workspace {
  PerToken<bf16> latents;  // The absorbed queries, [heads][kCachedValues]; later the results, [heads][kLatentSize].
  Split split;

  Workspace(Carver& carver, int heads, int tokens)
      : latents{carver.take<bf16>(int64_t{tokens} * heads * kCachedValues), heads * kCachedValues},
        split(Split::carve(carver, heads, 1, kLatentSize, tokens, multiprocessor_count())) {}
};

}  // namespace

size_t absorbed_workspace_bytes(int heads, const StepLimits& limits) {
  Carver carver;
  const Workspace workspace(carver, heads, most_split_tokens(limits));
  return carver.bytes();
}

void attend_absorbed(const LatentAttentionArgs& args, const Batch& batch, const AttentionMask& mask,
                     cudaStream_t stream) {
  const int tokens = batch.span.count;
  invariant(tokens <= most_split_tokens(args.limits), "the decoding tokens are within the step's limits");
  Carver carver(args.workspace);
  const auto [latents, split] = Workspace(carver, args.heads, tokens);
  const CachedLatents cache{{args.cache, kCachedValues}, args.cache.arena.page_tokens};

  launch(args.frequencies != nullptr ? absorb_and_append_kernel<true> : absorb_and_append_kernel<false>,
         {product_grid(args.heads, tokens, ceil_div(batch.grid_tokens(), kWarps)), kThreads}, stream, args, batch,
         latents, split);
  launch_decode(cache, latents.data, Sight(batch, /*chunked=*/false, mask), split, args.scale, stream);
  merge_parts(split, batch, {.out = latents, .starts_at_span = true}, stream);
  launch(args.gates.data != nullptr ? expand_kernel<true> : expand_kernel<false>,
         {product_grid(args.heads, tokens, 0), kThreads}, stream, args, batch, latents, split.parts);
}

}  // namespace attention

void latent_attention_decode(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  if (rows.count > 0) attention::attend_absorbed(args, attention::Batch::of(rows), args.mask, stream);
}

void latent_attention_append(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  if (rows.count == 0) return;
  const Batch batch = Batch::of(rows);
  launch(args.frequencies != nullptr ? append_kernel<true> : append_kernel<false>,
         {ceil_div(batch.span.count, kWarps), kThreads}, stream, args, batch);
}

}  // namespace headrace::cuda
