#include "backend/cuda/wide/kernel.cuh"

namespace headrace::cuda::wide {

// One size of tile serves, since the consumers fit their products to the tokens that a tile has.
void run_nibble_product(const Product& product, const Context& context) {
  with_epilogue(product.epilogue, [&]<Epilogue kEpilogue>() {
    if (product.matrix.format == WeightFormat::kInt4) {
      return launch_product<Config<WeightFormat::kInt4, kEpilogue, 128, 256>>(product, context);
    }
    launch_product<Config<WeightFormat::kMxfp4, kEpilogue, 128, 256>>(product, context);
  });
}

}  // namespace headrace::cuda::wide
