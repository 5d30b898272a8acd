// The product's kernel, and its launch with a given Config.
#pragma once

#include <algorithm>
#include <type_traits>

#include "backend/cuda/runtime/tensor_map.h"
#include "backend/cuda/wide/consumer.cuh"
#include "backend/cuda/wide/nibble_consumer.cuh"
#include "backend/cuda/wide/producers.cuh"
#include "backend/cuda/wide/scheduler.cuh"

namespace headrace::cuda::wide {

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) product_kernel(const __grid_constant__ ProductArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  // The shuffle keeps the address in a register. Otherwise every step derives it again from a slow special register.
  auto& pipeline =
      *static_cast<Pipeline<C>*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
  if (threadIdx.x == 0) {
    prefetch_tensor_map(args.weights);
    pipeline.init_barriers();
  }
  if (C::kMayPair && args.is_paired) synchronize_pair();
  __syncthreads();
  if (args.product.overlap.leads) wait_for_earlier_kernels();
  let_next_kernel_start();

  // Two consumers with 192 accumulators each need the registers that the producers can spare.
  constexpr int kProducerRegisters = C::kScaled ? 72 : 56;
  constexpr int kConsumerRegisters = C::kScaled ? 216 : 224;
  constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;
  const int warp = uniform_warp_index();
  if (warp < kProducerWarps) {
    if constexpr (C::kConsumers > 1) shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      Scheduler<C>(args, pipeline).run();
    } else if (warp == 1) {
      load_weights(args, pipeline);
    } else {
      TokenLoader<C>(args, pipeline, static_cast<int>(threadIdx.x % kTokenLoaders)).run();
    }
  } else {
    if constexpr (C::kConsumers > 1) grow_registers<kConsumerRegisters>();
    std::conditional_t<C::kNibbles, NibbleConsumer<C>, Consumer<C>>(args, pipeline, warp - kProducerWarps).run();
  }
}

template <typename C>
int tile_count(const Product& product, int tokens) {
  return ceil_div(tokens, C::kTokens) * ceil_div(product.output_width, C::kChannels) * product.splits;
}

// Pairs need groups that fill two tiles, and more tiles than blocks. They claim two tiles at a time, which must then
// belong to one group.
template <typename C>
bool runs_in_pairs(const Product& product, Blocks blocks, int tokens) {
  const int likely_tokens = static_cast<int>(product.grouping.likely_tokens(tokens));
  return C::kMayPair && likely_tokens > C::kTokens + kConsumerTokens &&
         product.matrix.groups * tile_count<C>(product, likely_tokens) > blocks.assigned &&
         (!product.overlap.exists() || tile_count<C>(product, 1) % kPairBlocks == 0);
}

template <typename C>
void launch_product(const Product& product, Blocks blocks, const Context& context) {
  static_assert(sizeof(Pipeline<C>) <= kMaxSharedBytes);
  const Matrix& matrix = product.matrix;
  const int row_bytes = matrix.cols * C::kWeightBytes / C::kStepColumns;
  const ProductArgs args{.weights = make_tensor_map(matrix.data,
                                                    {{row_bytes, 1, C::kWeightBytes},
                                                     {int64_t{matrix.groups} * matrix.rows, row_bytes, C::kBoxRows}},
                                                    C::kNibbles ? Swizzle::kNone : Swizzle::k128Bytes),
                         .product = product,
                         .tokens = context.tokens,
                         .blocks = blocks,
                         .steps = ceil_div(row_bytes, C::kWeightBytes) / product.splits,
                         .is_paired = runs_in_pairs<C>(product, blocks, context.tokens.padded)};
  const int most_tiles = matrix.groups * tile_count<C>(product, context.tokens.padded);
  launch(product_kernel<C>,
         {.grid = dim3(std::max(std::min(most_tiles, blocks.end) - blocks.first, 0)),
          .block = dim3(C::kThreads),
          .shared_bytes = sizeof(Pipeline<C>),
          .cluster = args.is_paired ? kPairBlocks : 1U},
         context.stream, args);
}

// Calls visit.template operator()<epilogue>().
template <typename Visit>
void with_epilogue(Epilogue epilogue, const Visit& visit) {
  switch (epilogue) {
    case Epilogue::kStoreBf16:
      return visit.template operator()<Epilogue::kStoreBf16>();
    case Epilogue::kStoreFloat:
      return visit.template operator()<Epilogue::kStoreFloat>();
    case Epilogue::kAddFloat:
      return visit.template operator()<Epilogue::kAddFloat>();
    case Epilogue::kGate:
      return visit.template operator()<Epilogue::kGate>();
  }
}

}  // namespace headrace::cuda::wide
