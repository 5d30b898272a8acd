#include "scheduler/step_budget.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace headrace {
namespace {

// Each row reads its whole context once, however short it is, so a step is cut to an eighth at most.
constexpr double kHighestPrice = 8;

// When no stream waits for it, a step may take this many times as long. It still holds up new requests.
constexpr double kPatienceAlone = 8;

double price_of(const StepBudget& budget, const Reading& reading) {
  if (budget.doubling_context == 0) return 1;
  const double price = static_cast<double>(reading.position) / budget.doubling_context;
  return std::clamp(price / (budget.others_decode ? 1 : kPatienceAlone), 1.0, kHighestPrice);
}

}  // namespace

std::vector<int> share_budget(const StepBudget& budget, std::span<const Reading> readings) {
  std::vector<int> shares(readings.size());
  int left = budget.tokens;
  const auto give = [&](size_t index, int most) {
    const double price = price_of(budget, readings[index]);
    const int tokens = std::min(static_cast<int>(std::ceil(most / price)), readings[index].row_limit - shares[index]);
    shares[index] += tokens;
    left -= std::min(static_cast<int>(tokens * price), most);
  };
  if (!readings.empty()) give(0, left - left / 2);

  std::vector<size_t> order(readings.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](size_t index) { return std::pair(readings[index].priority, readings[index].remaining); });
  for (const size_t index : order) give(index, left);
  return shares;
}

}  // namespace headrace
