#include "backend/cpu/layers/routed_experts.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/kernels/vector.h"
#include "core/error.h"

namespace headrace::cpu {

RoutedExperts::RoutedExperts(const Experts& block, int max_rows, WeightStore& weights, ScratchPlan& scratch)
    : block_(block),
      gate_(scratch.add(max_rows, block.routed.front().gate.rows)),
      up_(scratch.add(max_rows, block.routed.front().up.rows)),
      down_(scratch.add(max_rows, block.routed.front().down.rows)),
      counts_(block.routed.size()),
      next_row_(block.routed.size()),
      row_of_pick_(max_rows),
      token_of_row_(max_rows),
      weight_of_row_(max_rows) {
  for (const GatedMlp& expert : block.routed) held_.emplace_back(expert, weights);
}

template <typename BatchOf>
void RoutedExperts::run(Executor& executor, const BatchOf& batch_of) {
  first_halves_.clear();
  second_halves_.clear();
  for (int index = 0, row = 0; index < std::ssize(held_); ++index) {
    const Batch batch = batch_of(index, row);
    if (batch.tokens == 0) continue;
    invariant(batch.tokens <= std::ssize(token_of_row_) - row, "the experts' tokens fit their scratch");
    const Mlp& mlp = held_[index];
    const Rows up = executor.rows(up_).from(row);
    first_halves_.push_back(mlp.first_half(batch.in, executor.rows(gate_).from(row), up, batch.tokens, batch.gather));
    first_halves_.back().input_scales = batch.input_scales;
    second_halves_.push_back({mlp.down, up, batch.out, batch.tokens});
    row += batch.tokens;
  }
  executor.multiply_gated(first_halves_);
  executor.multiply(second_halves_);
}

void RoutedExperts::run_batched(const ExpertBatches& batches, Executor& executor) {
  invariant(batches.counts.size() == held_.size(), "each held expert has a count");
  run(executor, [&](int index, int /*first_row*/) {
    invariant(batches.counts[index] >= 0 && batches.counts[index] <= batches.capacity, "a count fits its batch");
    const int64_t first = int64_t{index} * batches.capacity;
    const float* scales = batches.input_scales != nullptr ? batches.input_scales + first : nullptr;
    return Batch{batches.counts[index], batches.in.from(first), nullptr, scales, batches.out.from(first)};
  });
}

void RoutedExperts::add_token_major(Rows in, std::span<const Pick> picks, Rows sum, Executor& executor) {
  sort_by_expert(picks);
  const Rows down = executor.rows(down_);
  run(executor, [&](int index, int first_row) {
    const float* scales = block_.scales_input ? weight_of_row_.data() + first_row : nullptr;
    return Batch{counts_[index], in, token_of_row_.data() + first_row, scales, down.from(first_row)};
  });

  const size_t width = held_.front().down->outputs;
  executor.for_tokens(static_cast<int>(picks.size()) / block_.active, [&](int token) {
    for (int i = token * block_.active; i < (token + 1) * block_.active; ++i) {
      if (held_index(picks[i]) == Experts::kNotHeld) continue;
      add_scaled({down[row_of_pick_[i]], width}, block_.scales_input ? 1 : picks[i].weight, sum[token]);
    }
  });
}

void RoutedExperts::sort_by_expert(std::span<const Pick> picks) {
  invariant(picks.size() <= row_of_pick_.size(), "the picks fit their scratch");
  std::ranges::fill(counts_, 0);
  for (const Pick& pick : picks) {
    if (const int index = held_index(pick); index != Experts::kNotHeld) ++counts_[index];
  }
  std::exclusive_scan(counts_.begin(), counts_.end(), next_row_.begin(), 0);
  for (int i = 0; i < std::ssize(picks); ++i) {
    const int index = held_index(picks[i]);
    if (index == Experts::kNotHeld) continue;
    const int row = row_of_pick_[i] = next_row_[index]++;
    token_of_row_[row] = i / block_.active;
    weight_of_row_[row] = picks[i].weight;
  }
}

}  // namespace headrace::cpu
