// Which rows go through attention together, and by which of its two kernels.
#pragma once

#include <vector>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::attention {

struct alignas(8) TokenSpan {
  int first = 0;
  int count = 0;
};

// Rows of either phase, and the span from their first token to their last. A token in it that belongs to none of the
// rows is dead. The workspace numbers tokens from the span's start.
struct Batch {
  Rows rows;
  TokenSpan span;  // For decoding, only a bound on its count: span_of() has the real one.

  static Batch of(const Rows& rows);

  // How many tokens a grid takes at once. A graph's bound may be far above what its rows have.
  int grid_tokens() const;
};

// Of prefill rows.
Rows some_of(const Rows& rows, int first, int count);

// The most tokens in a batch of decode.cuh.
int most_split_tokens(const StepLimits& limits);

// The microseconds that one multiprocessor of an H100 spends on 64 keys. Only their ratios matter much.
struct Costs {
  int heads = 0;
  int kv_heads = 0;
  double split = 0;      // In decode.cuh, for 64 queries.
  double whole = 0;      // In prefill.cuh, for 128 queries.
  double expansion = 0;  // Before prefill.cuh, for each head.

  static Costs of_latent(int heads) { return {heads, 1, 1.8, 1.12, 3.8}; }
  static Costs of_grouped(int heads, int kv_heads, int head_size) {
    return {heads, kv_heads, 0.35 + head_size / 330.0, head_size / 128.0};
  }
};

struct PrefillRun {
  Batch batch;
  bool splits = false;  // Takes decode.cuh, which divides the context among the blocks. Otherwise prefill.cuh.
};

// Gives each prefill row to the kernel that is done with it sooner. Few tokens after a long context would leave most
// blocks of prefill.cuh without a job, and would not repay the expansion of its latents.
std::vector<PrefillRun> plan_prefill(const Rows& rows, const StepLimits& limits, const Costs& costs,
                                     int multiprocessors);

}  // namespace headrace::cuda::attention
