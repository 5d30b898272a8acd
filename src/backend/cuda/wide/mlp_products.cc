#include "backend/cuda/wide/mlp_products.h"

#include <algorithm>
#include <cmath>

namespace headrace::cuda::wide {
namespace {

Product leading(Product product) {
  product.overlap.leads = true;
  return product;
}

// A block takes about as long for each byte of weights that it multiplies, however few tokens the tile has, and as long
// for a 4-bit weight as for a byte.
float likely_work(const Product& product, int tokens) {
  const Matrix& matrix = product.matrix;
  const float group_tokens = product.grouping.likely_tokens(tokens);
  const float passes = std::min(group_tokens, std::ceil(group_tokens / kLargestTileTokens));
  return passes * static_cast<float>(int64_t{matrix.groups} * matrix.rows * matrix.cols * size_of(matrix.format));
}

// More than its share of the work, since the routed experts' tiles fill the end better.
int blocks_for_shared(const Product& shared, const Product& routed, int tokens) {
  const float work = likely_work(shared, tokens);
  const float share = std::clamp(1.3F * work / (work + likely_work(routed, tokens)), 0.33F, 0.88F);
  return 2 * static_cast<int>(share * static_cast<float>(multiprocessor_count()) / 2);
}

}  // namespace

MlpProducts::MlpProducts(const Mlp& mlp, const ActivationsView& input, const Activations& gated, PerToken<bf16> out,
                         std::span<Counter> counters)
    : gate_up(gate_up_product(mlp, input, gated)),
      down{mlp.down, gated.view(), Epilogue::kStoreBf16, as_output(out), mlp.gate_up.cols} {
  gate_up.overlap = {.claimed_tiles = &counters[0], .written = &counters[2]};
  down.overlap = {.claimed_tiles = &counters[1], .awaited = &counters[2]};
}

void run_in_turn(const MlpProducts& products, const Context& context) {
  run_product(leading(products.gate_up), context);
  run_product(products.down, context);
}

// Blocks start in the order of their launches. So whichever product ends first leaves its multiprocessors to the
// other's remaining blocks, and a poor guess at the shares costs little.
void run_side_by_side(const MlpProducts& shared, const MlpProducts& routed, const Context& context) {
  if (context.tokens.padded == 0) return;
  const int blocks = blocks_for_shared(shared.gate_up, routed.gate_up, context.tokens.padded);
  const Blocks at_once{.end = blocks};
  const Blocks beside{.assigned = multiprocessor_count() - blocks};
  const Blocks remaining{.first = blocks, .assigned = blocks};
  run_product(leading(shared.gate_up), context, at_once);
  run_product(routed.gate_up, context, beside);
  run_product(shared.gate_up, context, remaining);
  run_product(shared.down, context, at_once);
  run_product(routed.down, context, beside);
  run_product(shared.down, context, remaining);
}

}  // namespace headrace::cuda::wide
