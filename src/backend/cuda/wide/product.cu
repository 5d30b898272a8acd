#include <algorithm>

#include "backend/cuda/wide/kernel.cuh"

namespace headrace::cuda::wide {
namespace {

// Smaller tiles occupy more multiprocessors, but take longer for each result. Fitted to an H100's time for a step.
template <typename C>
int estimated_time(const Product& product, int tokens) {
  const int consumers = ceil_div(std::min(tokens, C::kTokens), kConsumerTokens);
  const int step_nanoseconds = 130 + C::kRows * (consumers == 1 ? 17 : 28) / 10;
  return ceil_div(tile_count<C>(product, tokens), multiprocessor_count()) * step_nanoseconds;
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
  constexpr bool kGated = kEpilogue == Epilogue::kGate;
  if constexpr (!kGated || !Largest::kScaled) {  // Which needs a whole scale block of both halves.
    // Suits a router of 256 experts and a gate. In FP8 it would straddle scale blocks, and under kGate its
    // channels would not fill lines, so there it is Largest again.
    using Narrower = Config<kFormat, kEpilogue, 128, Largest::kScaled || kGated ? 256 : 192>;
    if (!product.grouping.exists()) {
      return launch_fastest<Largest, Narrower, Config<kFormat, kEpilogue, 64, 128>, Config<kFormat, kEpilogue, 64, 64>,
                            Config<kFormat, kEpilogue, 64, 32>>(product, context);
    }
  }
  launch_product<Largest>(product, context);
}

}  // namespace

void run_product(const Product& product, const Context& context) {
  const Encoding encoding = encoding_for(product.matrix.format);
  if (encoding == Encoding::kInterleaved) return run_nibble_product(product, context);
  with_epilogue(product.epilogue, [&]<Epilogue kEpilogue>() {
    if (encoding == Encoding::kQuantized) return choose_tile<WeightFormat::kFp8Block, kEpilogue>(product, context);
    choose_tile<WeightFormat::kBFloat16, kEpilogue>(product, context);
  });
}

}  // namespace headrace::cuda::wide
