#include "backend/cuda/attention/batch.h"

#include <gtest/gtest.h>

#include <tuple>

#include "backend/cuda/attention/paged_rows.h"

namespace headrace::cuda::attention {
namespace {

// Whether each run is split, its number of rows, and its first token and their count.
using Runs = std::vector<std::tuple<bool, int, int, int>>;

Runs plan(const std::vector<RowShape>& shapes, const Costs& costs) {
  const PagedRows paged(shapes, 256, 10);
  const Rows rows{
      .rows = paged.rows().data(), .count = static_cast<int>(shapes.size()), .host_rows = paged.rows().data()};
  Runs runs;
  for (const auto& [batch, splits] : plan_prefill(rows, {.rows = 64, .tokens = 8192}, costs, 132)) {
    runs.emplace_back(splits, batch.rows.count, batch.span.first, batch.span.count);
  }
  return runs;
}

TEST(PlanPrefill, SplitsOnlyFewTokensAfterLongContexts) {
  for (const Costs& costs : {Costs::of_latent(32), Costs::of_grouped(16, 2, 256), Costs::of_grouped(32, 8, 128)}) {
    EXPECT_EQ(plan({{0, 5}, {100, 200}, {100'000, 200}, {9000, 5}, {100'000, 2000}}, costs),
              (Runs{{false, 2, 10, 205}, {true, 2, 215, 205}, {false, 1, 420, 2000}}));
  }
}

TEST(PlanPrefill, KeepsSplitRunsWithinTheWorkspace) {
  EXPECT_EQ(plan(std::vector<RowShape>(12, {100'000, 100}), Costs::of_latent(32)),
            (Runs{{true, 10, 10, 1000}, {true, 2, 1010, 200}}));
}

}  // namespace
}  // namespace headrace::cuda::attention
