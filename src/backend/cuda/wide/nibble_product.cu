#include "backend/cuda/wide/kernel.cuh"

namespace headrace::cuda::wide {
namespace {

// The consumers fit their products to the tokens that a tile has. Tiles that hold fewer leave room for more stages,
// which lets the weights stream faster.
template <WeightFormat kFormat, Epilogue kEpilogue>
void choose_tile(const Product& product, Blocks blocks, const Context& context) {
  using Small = Config<kFormat, kEpilogue, 32, 256>;
  if constexpr (kEpilogue == Epilogue::kGate || kEpilogue == Epilogue::kStoreBf16) {  // Those of experts.
    const float tokens = product.grouping.likely_tokens(context.tokens.padded);
    if (tokens <= 0.75F * Small::kTokens) return launch_product<Small>(product, blocks, context);
  }
  launch_product<Config<kFormat, kEpilogue, kLargestTileTokens, 256>>(product, blocks, context);
}

}  // namespace

void run_nibble_product(const Product& product, Blocks blocks, const Context& context) {
  with_epilogue(product.epilogue, [&]<Epilogue kEpilogue>() {
    if (product.matrix.format == WeightFormat::kInt4) {
      return choose_tile<WeightFormat::kInt4, kEpilogue>(product, blocks, context);
    }
    choose_tile<WeightFormat::kMxfp4, kEpilogue>(product, blocks, context);
  });
}

}  // namespace headrace::cuda::wide
