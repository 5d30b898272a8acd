#pragma once

#include <span>
#include <vector>

#include "backend/cpu/layers/mlp.h"
#include "backend/cpu/layers/router.h"

namespace headrace::cpu {

// Input that is already sorted by expert, as a dispatch across ranks delivers it. The i-th held expert has the rows
// from i * capacity on, of which the first counts[i] are real. The others are neither read nor written.
struct ExpertBatches {
  Rows in;
  Rows out;  // Before the routing weights.
  int capacity = 0;
  std::span<const int> counts;
  const float* input_scales = nullptr;  // If set, a factor for each row of `in`.
};

// The routed experts that this rank holds. Each one's weights are read once for all its tokens. The scratch is
// undefined on entry, and a row's result depends on no other row.
class RoutedExperts {
 public:
  // A call takes at most `max_rows` pairs of a token and an expert.
  RoutedExperts(const Experts& block, int max_rows, WeightStore& weights, ScratchPlan& scratch);

  // Adds to each token's row of `sum` the weighted results of those of its `active` picks that are held.
  void add_token_major(Rows in, std::span<const Pick> picks, Rows sum, Executor& executor);

  void run_batched(const ExpertBatches& batches, Executor& executor);

  // How many tokens each held expert got from the last `add_token_major`.
  std::span<const int> counts() const { return counts_; }

 private:
  // The tokens of one expert.
  struct Batch {
    int tokens;
    Rows in;
    const int* gather;
    const float* input_scales;
    Rows out;
  };

  int held_index(Pick pick) const {
    return pick.expert == Pick::kNone ? Experts::kNotHeld : block_.held_index(pick.expert);
  }
  void sort_by_expert(std::span<const Pick> picks);
  // `batch_of(index, first_row)` describes a held expert's tokens, given how many those before it have.
  template <typename BatchOf>
  void run(Executor& executor, const BatchOf& batch_of);

  const Experts& block_;
  std::vector<Mlp> held_;
  Buffer gate_, up_, down_;

  std::vector<int> counts_, next_row_;  // For each held expert.
  std::vector<int> row_of_pick_;        // Rows are sorted by expert. Undefined for an expert that is not held.
  std::vector<int> token_of_row_;
  std::vector<float> weight_of_row_;
  std::vector<GatedProduct> first_halves_;
  std::vector<Product> second_halves_;
};

}  // namespace headrace::cpu
