// The product's kernel, and its launch with a given Config.
#pragma once

#include <algorithm>
#include <type_traits>

#include "backend/cuda/runtime/tensor_map.h"
#include "backend/cuda/wide/consumer.cuh"
#include "backend/cuda/wide/nibble_consumer.cuh"
#include "backend/cuda/wide/producers.cuh"

namespace headrace::cuda::wide {

// Two consumers with 192 accumulators each need the registers that the producers can spare.
inline constexpr int kProducerRegisters = 56;
inline constexpr int kConsumerRegisters = 224;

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
  __syncthreads();
  if (args.product.grouping.waits_for_lists) wait_for_earlier_kernels();
  let_next_kernel_start();

  constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;
  const int warp = uniform_warp_index();
  if (warp < kProducerWarps) {
    if constexpr (C::kConsumers > 1) shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      schedule_tiles(args, pipeline);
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
  return ceil_div(tokens, C::kTokens) * ceil_div(product.output_width, C::kChannels);
}

template <typename C>
void launch_product(const Product& product, const Context& context) {
  static_assert(sizeof(Pipeline<C>) <= kMaxSharedBytes);
  const Matrix& matrix = product.matrix;
  const int row_bytes = matrix.cols * C::kWeightBytes / C::kStepColumns;
  const ProductArgs args{.weights = make_tensor_map(matrix.data,
                                                    {{row_bytes, 1, C::kWeightBytes},
                                                     {int64_t{matrix.groups} * matrix.rows, row_bytes, C::kPartRows}},
                                                    C::kNibbles ? Swizzle::kNone : Swizzle::k128Bytes),
                         .product = product,
                         .tokens = context.tokens,
                         .steps = ceil_div(row_bytes, C::kWeightBytes)};
  const int most_tiles = matrix.groups * tile_count<C>(product, context.tokens.padded);
  launch(product_kernel<C>,
         {.grid = dim3(std::min(most_tiles, multiprocessor_count())),
          .block = dim3(C::kThreads),
          .shared_bytes = sizeof(Pipeline<C>)},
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
