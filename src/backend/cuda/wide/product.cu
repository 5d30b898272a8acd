#include <algorithm>

#include "backend/cuda/wide/kernel.cuh"

namespace headrace::cuda::wide {
namespace {

// Smaller tiles occupy more multiprocessors, but take longer for each result. Fitted to an H100's time for a step.
template <typename C>
int estimated_time(const Product& product, Blocks blocks, int tokens) {
  const int consumers = ceil_div(std::min(tokens, C::kTokens), kConsumerTokens);
  const int step_nanoseconds = 130 + C::kRows * (consumers == 1 ? 17 : 28) / 10;
  // Where power limits the clock, a last wave that leaves multiprocessors idle makes up about half of that in speed.
  const int tiles = std::max(tile_count<C>(product, tokens), blocks.assigned);
  return (round_up(tiles, blocks.assigned) + tiles) * step_nanoseconds / (2 * blocks.assigned);
}

template <typename C, typename... Others>
void launch_fastest(const Product& product, Blocks blocks, const Context& context) {
  if constexpr (sizeof...(Others) > 0) {
    const int tokens = context.tokens.padded;
    if (((estimated_time<Others>(product, blocks, tokens) < estimated_time<C>(product, blocks, tokens)) || ...)) {
      return launch_fastest<Others...>(product, blocks, context);
    }
  }
  launch_product<C>(product, blocks, context);
}

template <WeightFormat kFormat, Epilogue kEpilogue>
void choose_tile(const Product& product, Blocks blocks, const Context& context) {
  using Largest = Config<kFormat, kEpilogue, kLargestTileTokens, 256>;
  constexpr bool kGated = kEpilogue == Epilogue::kGate;
  if constexpr (!kGated || !Largest::kScaled) {  // Which needs a whole scale block of both halves.
    // Suits a router of 256 experts and a gate. In FP8 it would straddle scale blocks, and under kGate its
    // channels would not fill lines, so there it is Largest again.
    using Narrower = Config<kFormat, kEpilogue, kLargestTileTokens, Largest::kScaled || kGated ? 256 : 192>;
    if (!product.grouping.exists()) {
      return launch_fastest<Largest, Narrower, Config<kFormat, kEpilogue, 64, 128>, Config<kFormat, kEpilogue, 64, 64>,
                            Config<kFormat, kEpilogue, 64, 32>>(product, blocks, context);
    }
  }
  launch_product<Largest>(product, blocks, context);
}

}  // namespace

void run_product(const Product& product, const Context& context, Blocks blocks) {
  const Encoding encoding = encoding_for(product.matrix.format);
  if (encoding == Encoding::kInterleaved) return run_nibble_product(product, blocks, context);
  with_epilogue(product.epilogue, [&]<Epilogue kEpilogue>() {
    if (encoding == Encoding::kQuantized)
      return choose_tile<WeightFormat::kFp8Block, kEpilogue>(product, blocks, context);
    choose_tile<WeightFormat::kBFloat16, kEpilogue>(product, blocks, context);
  });
}

}  // namespace headrace::cuda::wide
