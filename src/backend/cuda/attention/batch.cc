#include "backend/cuda/attention/batch.h"

#include <algorithm>
#include <span>

#include "core/error.h"

namespace headrace::cuda::attention {
namespace {

constexpr int kMostSplitPrefillTokens = 1024;
constexpr int kCostKeys = 64;
constexpr int kSplitQueries = 64;
constexpr int kWholeQueries = 128;

// A run of its own costs some launches, and each query's result goes through the workspace.
constexpr double kRunMicroseconds = 20;
constexpr double kMergeMicroseconds = 0.003;

bool prefers_split(const DeviceRow& row, const Costs& costs, double multiprocessors) {
  if (row.token_count > kMostSplitPrefillTokens) return false;
  const int tiles = ceil_div(row.position + row.token_count, kCostKeys);
  const int split_jobs = costs.kv_heads * ceil_div(row.token_count * costs.heads / costs.kv_heads, kSplitQueries);
  const int whole_jobs = costs.heads * ceil_div(row.token_count, kWholeQueries);
  const double split = tiles * costs.split * split_jobs / multiprocessors + kRunMicroseconds +
                       kMergeMicroseconds * row.token_count * costs.heads;
  const double whole = tiles * (costs.whole * std::max(whole_jobs / multiprocessors, 1.0) +
                                costs.expansion * costs.heads / multiprocessors);
  return split < whole;
}

// `row` follows the batch's rows.
Batch with_row(Batch batch, const DeviceRow& row) {
  const int first = batch.rows.count == 0 ? row.first_token : std::min(batch.span.first, row.first_token);
  batch.span = {first, std::max(batch.span.first + batch.span.count, row.first_token + row.token_count) - first};
  batch.rows.max_row_tokens = std::max(batch.rows.max_row_tokens, row.token_count);
  ++batch.rows.count;
  return batch;
}

}  // namespace

Batch Batch::of(const Rows& rows) {
  if (rows.host_rows == nullptr) return {rows, {.count = rows.count * rows.max_row_tokens}};
  Batch batch{some_of(rows, 0, 0)};
  for (const DeviceRow& row : std::span(rows.host_rows, rows.count)) batch = with_row(batch, row);
  return batch;
}

int Batch::grid_tokens() const {
  constexpr int kFewest = 64;
  return rows.host_rows != nullptr ? span.count : std::min(span.count, std::max(rows.count, kFewest));
}

Rows some_of(const Rows& rows, int first, int count) {
  return {.rows = rows.rows + first, .pages = rows.pages, .count = count, .host_rows = rows.host_rows + first};
}

int most_split_tokens(const StepLimits& limits) {
  return std::max(limits.rows * limits.decode_row_tokens, std::min(limits.tokens, kMostSplitPrefillTokens));
}

std::vector<PrefillRun> plan_prefill(const Rows& rows, const StepLimits& limits, const Costs& costs,
                                     int multiprocessors) {
  std::vector<PrefillRun> runs;
  for (int index = 0; index < rows.count; ++index) {
    const DeviceRow& row = rows.host_rows[index];
    invariant(row.token_count > 0 && row.first_token + row.token_count <= limits.tokens,
              "a prefill row has tokens, and they lie within the step's limits");
    const bool splits = prefers_split(row, costs, multiprocessors);
    const bool joins = !runs.empty() && runs.back().splits == splits &&
                       (!splits || with_row(runs.back().batch, row).span.count <= most_split_tokens(limits));
    if (!joins) runs.push_back({{some_of(rows, index, 0)}, splits});
    runs.back().batch = with_row(runs.back().batch, row);
  }
  return runs;
}

}  // namespace headrace::cuda::attention
