// The one matrix kernel for few tokens.
//
// A block copies 16 rows to shared memory before it waits for its input, and multiplies them by all tokens. Several
// blocks share a multiprocessor, whose copies arrive in order, and each block that ends makes room for another, of this
// kernel or the next. So memory stays busy while blocks multiply, and across the boundary between kernels.
#include <cooperative_groups.h>

#include <algorithm>

#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/narrow/outputs.cuh"
#include "backend/cuda/narrow/slab.cuh"
#include "backend/cuda/runtime/hopper.cuh"
#include "backend/cuda/runtime/tensor_map.h"

namespace headrace::cuda::narrow {
namespace {

constexpr int kResults = kMaxTokens * kTilePairs;
constexpr int kMinWarps = kResults / kWarpSize;
constexpr int kMaxWarps = 12;

constexpr int kMaxClusterBlocks = 8;

// How blocks cover a product. The plain way has no registers to spare for the others, so each is a kernel of its own.
enum class Cover : uint8_t {
  kPlain,     // A block for each tile of each group.
  kRevisits,  // Blocks for only some of the routed groups, which go on to the others.
  kClusters,  // Where tiles are few: a cluster for each, with a block for each slab.
};

// A tile's rows come as one slab or, if they are long, as several.
struct Tiling {
  CUtensorMap slabs;
  int slab_steps;
  int row_steps;
  int slabs_per_tile;
};

// Where a block starts.
struct Origin {
  int pair;
  int step;

  template <Cover kCover>
  __device__ static Origin of(const Tiling& tiling) {
    if constexpr (kCover != Cover::kClusters) return {static_cast<int>(blockIdx.x) * kTilePairs, 0};
    return {static_cast<int>(__clusterIdx().x) * kTilePairs,
            static_cast<int>(__clusterRelativeBlockRank()) * tiling.slab_steps};
  }
};

struct Shared {
  Mbarrier loaded;
  Group group;
  float2 scales[kMaxWarps * kWarpSteps];
};

__device__ Group find_group(const Groups& groups, int index) {
  if (index < groups.common_count) {
    return {static_cast<uint16_t>(groups.common_matrix), static_cast<uint16_t>((1U << *groups.tokens.live) - 1)};
  }
  if (groups.just_routed) wait_for_earlier_kernels();
  return load_from_l2(&groups.routing->groups[index - groups.common_count]);
}

// For the first warp: starts to copy a slab and its scales.
template <WeightFormat kFormat, typename Output>
__device__ void request_slab(const Matrix& matrix, const Tiling& tiling, int stacked, Origin origin, const Slab& slab,
                             Shared& shared) {
  const int first_pair = origin.pair;
  const int first_step = origin.step;
  if (elect_one()) {
    shared.loaded.arrive_expecting(Slab::bytes(tiling.slab_steps));
    tma_load(slab.row(0), tiling.slabs, shared.loaded, {0, first_step * kStepSpans, first_pair, 0, stacked},
             CachePolicy::kEvictFirst);
  }
  if constexpr (Decoder<kFormat>::kScaling == Scaling::kBlock) {
    const int2 rows = Output::rows(matrix, first_pair);
#pragma unroll 1
    for (int step = threadIdx.x; step < min(tiling.slab_steps, tiling.row_steps - first_step); step += kWarpSize) {
      const auto scale_of = [&](int row) {
        return matrix.scales + unsigned(stacked * matrix.rows + row) / kScaleBlock * tiling.row_steps + first_step +
               step;
      };
      copy_word_async(&shared.scales[step].x, scale_of(rows.x));
      copy_word_async(&shared.scales[step].y, scale_of(rows.y));
    }
    shared.loaded.arrive_after_word_copies();
  }
}

__device__ float2 sum_over_warps(const float2* partial_sums) {
  float2 sum{};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    const float2 part = warp * kWarpSize < blockDim.x ? partial_sums[warp * kResults + threadIdx.x] : float2{};
    sum = {sum.x + part.x, sum.y + part.y};
  }
  return sum;
}

// For the whole cluster. Only its first block gets the sum.
__device__ float2 sum_over_cluster(float2 sum) {
  __shared__ float2 sums[kResults];
  const auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.x < kResults) sums[threadIdx.x] = sum;
  cluster.sync();
  if (threadIdx.x < kResults && cluster.block_rank() == 0) {
#pragma unroll
    for (int block = 1; block < kMaxClusterBlocks; ++block) {
      const float2 part = block < cluster.num_blocks() ? cluster.map_shared_rank(sums, block)[threadIdx.x] : float2{};
      sum = {sum.x + part.x, sum.y + part.y};
    }
  }
  cluster.sync();
  return sum;
}

// For the whole block: its tile of shared.group, which is the product's index-th and whose first slab is on its way.
template <WeightFormat kFormat, Cover kCover, typename Output>
__device__ void multiply_tile(const Product& product, const Output& output, const Tiling& tiling, int index, int parity,
                              const Slab& slab, Shared& shared) {
  const auto& [matrix, input, groups] = product;
  const Group group = shared.group;
  const Origin origin = Origin::of<kCover>(tiling);
  auto* const partial_sums = reinterpret_cast<float2*>(slab.row(kTileRows));
  const int warp = uniform_warp_index();
  const int lane = threadIdx.x % kWarpSize;

  const int result_token = threadIdx.x / kTilePairs;
  const int result_row = index * kMaxTokens + result_token;
  const int result_pair = origin.pair + threadIdx.x % kTilePairs;
  const bool has_result = result_token < kMaxTokens && (group.tokens >> result_token & 1) != 0;
  const auto stack_rows = [&](int pair) {
    const int2 rows = Output::rows(matrix, origin.pair + pair);
    return int2{group.matrix * matrix.rows + rows.x, group.matrix * matrix.rows + rows.y};
  };
  typename Output::Operand operand;
  double squares = 0;
  if (has_result) operand = output.load(result_row, result_pair);
  if (has_result && input.squares != nullptr) squares = input.squares[result_token];

  // Lanes whose token takes no part repeat one that does.
  const bool takes_part = (group.tokens >> lane / 4 & 1) != 0;
  const int token = takes_part ? lane / 4 : __ffs(group.tokens) - 1;
  const bf16* values = input.values[(input.per_group ? index * kMaxTokens : 0) + token];
  float2 sums[2] = {};
#pragma unroll 1
  for (int first_step = origin.step;; parity ^= 1) {
    const int step = first_step + warp * kWarpSteps;
    const Slice<kFormat> slice(matrix, stack_rows(lane / 4), values, takes_part, step);
    shared.loaded.wait(parity);
    first_step += tiling.slab_steps;
    slice.multiply(slab, warp * kWarpSteps, min(first_step, tiling.row_steps) - step, shared.scales, sums);
    if (first_step >= tiling.row_steps || kCover == Cover::kClusters) break;
    __syncthreads();
    if (warp == 0) request_slab<kFormat, Output>(matrix, tiling, group.matrix, {origin.pair, first_step}, slab, shared);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) partial_sums[warp * kResults + (lane % 4 * 2 + i) * kTilePairs + lane / 4] = sums[i];
  __syncthreads();

  float2 result = has_result ? sum_over_warps(partial_sums) : float2{};
  if constexpr (kCover == Cover::kClusters) result = sum_over_cluster(result);
  if (!has_result || origin.step > 0) return;
  const float mean_square = __fdividef(static_cast<float>(squares), matrix.cols);
  float factor = input.squares == nullptr ? 1 : rsqrtf(mean_square + input.epsilon);
  if (input.factors != nullptr) factor *= input.factors[result_row];
  if constexpr (Decoder<kFormat>::kScaling == Scaling::kRow) {
    const int2 rows = stack_rows(threadIdx.x % kTilePairs);
    result = {result.x * matrix.scales[rows.x], result.y * matrix.scales[rows.y]};
  }
  output.store(result_row, result_pair, {result.x * factor, result.y * factor}, operand);
}

// Grid: (tiles, groups). Shared memory: the slab, and then each warp's kResults sums.
template <WeightFormat kFormat, typename Output, Cover kCover>
__global__ void __maxnreg__(is_4bit(kFormat) ? 72 : 80)
    product_kernel(const __grid_constant__ Product product, const __grid_constant__ Output output,
                   const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(128) std::byte slab_bytes[];
  __shared__ Shared shared;
  const Groups& groups = product.groups;
  const Slab slab(slab_bytes, tiling.slab_steps);
  const bool is_first_warp = uniform_warp_index() == 0;
  const auto start = [&](Group group) {
    shared.group = group;
    if (group.tokens != 0)
      request_slab<kFormat, Output>(product.matrix, tiling, group.matrix, Origin::of<kCover>(tiling), slab, shared);
  };

  if (is_first_warp) {
    if (!groups.just_routed) let_next_kernel_start();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(tiling.slabs);
      shared.loaded.init(1 + (Decoder<kFormat>::kScaling == Scaling::kBlock ? kWarpSize : 0));
      Mbarrier::publish();
    }
    __syncwarp();
    start(find_group(groups, blockIdx.y));
  }
  __syncthreads();
  wait_for_earlier_kernels();
  if (groups.just_routed) let_next_kernel_start();

  int parity = 0;
#pragma unroll 1
  for (int index = blockIdx.y; shared.group.tokens != 0; parity ^= tiling.slabs_per_tile % 2) {
    const int next_index = index + groups.routed_blocks;
    const bool has_next = kCover == Cover::kRevisits && index >= groups.common_count &&
                          next_index < groups.common_count + groups.max_routed;
    const Group next = has_next ? find_group(groups, next_index) : Group{};
    multiply_tile<kFormat, kCover>(product, output, tiling, index, parity, slab, shared);
    if (next.tokens == 0) return;
    if (is_first_warp) start(next);
    __syncthreads();
    index = next_index;
  }
}

// Axes: a span's bytes, a row's spans, pairs, a pair's two rows, and the stack. One copy thus brings a whole slab.
template <typename Output>
CUtensorMap map_slabs(const Matrix& matrix, int pairs, int steps) {
  const int64_t row_bytes = code_bytes(matrix.format, matrix.cols);
  return make_tensor_map(matrix.data,
                         {{kSpanBytes, 1, kSpanBytes},
                          {row_bytes / kSpanBytes, kSpanBytes, Slab::row_bytes(steps) / kSpanBytes},
                          {pairs, Output::rows(matrix, 1).x * row_bytes, kTilePairs},
                          {2, Output::rows(matrix, 0).y * row_bytes, 2},
                          {matrix.groups, matrix.rows * row_bytes}},
                         Swizzle::kNone);
}

template <typename Output, Cover kCover>
auto* kernel_for(WeightFormat format) {
  switch (format) {
    case WeightFormat::kFp8Block:
      return product_kernel<WeightFormat::kFp8Block, Output, kCover>;
    case WeightFormat::kFp8Channel:
      return product_kernel<WeightFormat::kFp8Channel, Output, kCover>;
    case WeightFormat::kInt4:
      return product_kernel<WeightFormat::kInt4, Output, kCover>;
    case WeightFormat::kMxfp4:
      return product_kernel<WeightFormat::kMxfp4, Output, kCover>;
    default:
      return product_kernel<WeightFormat::kBFloat16, Output, kCover>;
  }
}

int steps_per_row(const Matrix& matrix) { return ceil_div<int>(code_bytes(matrix.format, matrix.cols), kStepBytes); }
int slabs_per_tile(const Matrix& matrix) { return ceil_div(steps_per_row(matrix), kMaxWarps * kWarpSteps); }

template <typename Output, Cover kCover = Cover::kPlain>
void launch_product(const Product& product, int pairs, const Output& output, cudaStream_t stream) {
  const auto& [matrix, input, groups] = product;
  const int row_steps = steps_per_row(matrix);
  const int slabs = slabs_per_tile(matrix);
  const int slab_steps = ceil_div(row_steps, slabs);
  const int warps = std::max(kMinWarps, ceil_div(slab_steps, kWarpSteps));
  const size_t shared_bytes = Slab::bytes(slab_steps) + sizeof(float2) * warps * kResults;
  const unsigned cluster = kCover == Cover::kClusters ? slabs : 1;
  const dim3 grid(pairs / kTilePairs * cluster, groups.common_count + groups.routed_blocks);
  launch(kernel_for<Output, kCover>(matrix.format), {grid, dim3(warps * kWarpSize), shared_bytes, cluster}, stream,
         product, output, Tiling{map_slabs<Output>(matrix, pairs, slab_steps), slab_steps, row_steps, slabs});
}

// For the products that routed groups can have.
template <typename Output>
void launch_grouped(const Product& product, int pairs, const Output& output, cudaStream_t stream) {
  const bool revisits = product.groups.routed_blocks < product.groups.max_routed;
  (revisits ? launch_product<Output, Cover::kRevisits> : launch_product<Output>)(product, pairs, output, stream);
}

}  // namespace

void multiply(const Product& product, PerToken<bf16> out, cudaStream_t stream) {
  launch_product(product, product.matrix.rows / 2, StoreBf16{.out = out}, stream);
}

// Routers and low-rank projections come here, whose few, long rows would leave most multiprocessors idle.
void multiply(const Product& product, PerToken<float> out, cudaStream_t stream) {
  const int slabs = slabs_per_tile(product.matrix);
  const bool has_few_tiles =
      product.groups.routing == nullptr && product.matrix.rows / kTileRows <= multiprocessor_count();
  const bool takes_clusters = has_few_tiles && slabs > 1 && slabs <= kMaxClusterBlocks;
  (takes_clusters ? launch_product<StoreFloat, Cover::kClusters>
                  : launch_grouped<StoreFloat>)(product, product.matrix.rows / 2, StoreFloat{.out = out}, stream);
}

void multiply_gated(const Product& product, int width, GateActivation activation, PerToken<bf16> out,
                    cudaStream_t stream) {
  launch_grouped(product, width, StoreGated{.activation = activation, .out = out}, stream);
}

void multiply_into_stream(const Product& product, const StreamUpdate& update, cudaStream_t stream) {
  launch_product(product, update.hidden / 2, AddToStream{.update = update}, stream);
}

}  // namespace headrace::cuda::narrow
