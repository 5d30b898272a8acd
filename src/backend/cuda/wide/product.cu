#include <algorithm>

#include "backend/cuda/runtime/tensor_map.h"
#include "backend/cuda/wide/consumer.cuh"
#include "backend/cuda/wide/producers.cuh"

namespace headrace::cuda::wide {
namespace {

// Two consumers with 192 accumulators each need the registers that the producers can spare.
constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;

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
    Consumer<C>(args, pipeline, warp - kProducerWarps).run();
  }
}

template <typename C>
int tile_count(const Product& product, int tokens) {
  return ceil_div(tokens, C::kTokens) * ceil_div(product.output_width, C::kChannels);
}

// Smaller tiles occupy more multiprocessors, but take longer for each result. Fitted to an H100's time for a step.
template <typename C>
int estimated_time(const Product& product, int tokens) {
  const int consumers = ceil_div(std::min(tokens, C::kTokens), kConsumerTokens);
  const int step_nanoseconds = 130 + C::kRows * (consumers == 1 ? 17 : 28) / 10;
  return ceil_div(tile_count<C>(product, tokens), multiprocessor_count()) * step_nanoseconds;
}

template <typename C>
void launch_product(const Product& product, const Context& context) {
  static_assert(sizeof(Pipeline<C>) <= kMaxSharedBytes);
  const Matrix& matrix = product.matrix;
  const int row_bytes = matrix.cols * size_of(matrix.format);
  const ProductArgs args{
      .weights = make_tensor_map(
          matrix.data, {{row_bytes, 1, kStepBytes}, {int64_t{matrix.groups} * matrix.rows, row_bytes, C::kPartRows}}),
      .product = product,
      .tokens = context.tokens,
      .steps = ceil_div(row_bytes, kStepBytes)};
  const int most_tiles = matrix.groups * tile_count<C>(product, context.tokens.padded);
  launch(product_kernel<C>,
         {.grid = dim3(std::min(most_tiles, multiprocessor_count())),
          .block = dim3(C::kThreads),
          .shared_bytes = sizeof(Pipeline<C>)},
         context.stream, args);
}

template <typename C, typename... Others>
void launch_fastest(const Product& product, const Context& context) {
  if constexpr (sizeof...(Others) > 0) {
    const int tokens = context.tokens.padded;
    if (((estimated_time<Others>(product, tokens) < estimated_time<C>(product, tokens)) || ...)) {
      return launch_fastest<Others...>(product, context);
    }
  }
  launch_product<C>(product, context);
}

template <WeightFormat kFormat, Epilogue kEpilogue>
void choose_tile(const Product& product, const Context& context) {
  using Largest = Config<kFormat, kEpilogue, 128, 256>;
  if constexpr (kEpilogue != Epilogue::kGate) {  // Which needs a whole scale block of both halves.
    // Suits a router of 256 experts and a gate. In FP8 it would straddle scale blocks, so there it is Largest again.
    using Narrower = Config<kFormat, kEpilogue, 128, Largest::kScaled ? 256 : 192>;
    if (!product.grouping.exists()) {
      return launch_fastest<Largest, Narrower, Config<kFormat, kEpilogue, 64, 128>, Config<kFormat, kEpilogue, 64, 64>,
                            Config<kFormat, kEpilogue, 64, 32>>(product, context);
    }
  }
  launch_product<Largest>(product, context);
}

template <WeightFormat kFormat>
void choose_epilogue(const Product& product, const Context& context) {
  switch (product.epilogue) {
    case Epilogue::kStoreBf16:
      return choose_tile<kFormat, Epilogue::kStoreBf16>(product, context);
    case Epilogue::kStoreFloat:
      return choose_tile<kFormat, Epilogue::kStoreFloat>(product, context);
    case Epilogue::kAddFloat:
      return choose_tile<kFormat, Epilogue::kAddFloat>(product, context);
    case Epilogue::kGate:
      return choose_tile<kFormat, Epilogue::kGate>(product, context);
  }
}

}  // namespace

void run_product(const Product& product, const Context& context) {
  if (product.matrix.format == WeightFormat::kFp8Block) {
    choose_epilogue<WeightFormat::kFp8Block>(product, context);
  } else {
    choose_epilogue<WeightFormat::kBFloat16>(product, context);
  }
}

}  // namespace headrace::cuda::wide
