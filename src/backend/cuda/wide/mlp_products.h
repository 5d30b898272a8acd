// The products of an expert layer's Mlps, and the order and the shares of the GPU in which they run.
#pragma once

#include <span>

#include "backend/cuda/wide/product.h"

namespace headrace::cuda::wide {

// The second starts on each group as soon as the first has written it.
struct MlpProducts {
  Product gate_up;
  Product down;

  static size_t counter_count(int groups) { return 2 + groups; }

  // An earlier kernel clears the counters.
  MlpProducts(const Mlp& mlp, const ActivationsView& input, const Activations& gated, PerToken<bf16> out,
              std::span<Counter> counters);
};

void run_in_turn(const MlpProducts& products, const Context& context);

// A shared expert is short of arithmetic where the routed ones are short of bandwidth, so they run at the same time.
void run_side_by_side(const MlpProducts& shared, const MlpProducts& routed, const Context& context);

}  // namespace headrace::cuda::wide
