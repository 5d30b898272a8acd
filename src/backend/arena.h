// What all back ends decide alike about the cache arena.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace headrace {

struct MemoryBudget {
  std::string device_name;
  int64_t available_bytes = 0;  // For weights, scratch and arena together.
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
  int64_t withheld_bytes = 0;             // Free, but beyond --gpu-memory-utilization.
  int64_t ample_cache_bytes = INT64_MAX;  // The arena takes more only to hold one sequence of the greatest length.
};

// The length that is asked for, or else the model's limit. Throws a SetupError if it is beyond that limit.
int longest_sequence(const Model& model, const BackendOptions& options);

// Sizes the arena from what is left, but no larger than the lanes and a prefix cache have use for, and settles
// `max_model_len`. If the model does not fit, throws a SetupError that says how much memory it needs and which flags
// would help. Ranks call it together, and all go by the budget that leaves the least.
Capacity plan_capacity(const Model& model, const BackendOptions& options, const MemoryBudget& own_budget);

// A row's lists of pages must be long enough, and it must lie within one chunk.
void check_pages(const Row& row, const CacheLayout& layout);

// Pages whose contents before `step` mean nothing, wherever its decoding rows turn out to stand: those whose first
// token it may write, and states that it writes unread.
std::vector<Page> fresh_pages(Step step, const CacheLayout& layout);

}  // namespace headrace
