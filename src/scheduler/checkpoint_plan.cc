#include "scheduler/checkpoint_plan.h"

#include <algorithm>
#include <iterator>

#include "backend/step.h"

namespace headrace {
namespace {

// Beside the end of the first message, which many conversations share: the starts of the messages that may be edited.
constexpr int kLastBoundaries = 2;

}  // namespace

// The next turn seldom repeats a prompt to its very end, where a template opens the reply's reasoning or the last word
// is split anew. So the last checkpoint stands a little before it.
CheckpointPlan::CheckpointPlan(const CachePolicy& policy, bool rewinds, const Prompt& prompt)
    : spacing_(policy.spacing), rewinds_(rewinds) {
  const int end = prompt.length - 1 - (rewinds ? 0 : spacing_);
  std::vector<int> places{end, std::min(prompt.fork, end)};
  for (int place = policy.interval; place < end; place += policy.interval) places.push_back(place);
  if (!rewinds) {
    const auto first = std::ranges::upper_bound(prompt.boundaries, spacing_);
    const auto last = std::max(first, std::ranges::lower_bound(prompt.boundaries, end));
    if (first != last) places.push_back(*first);
    places.insert(places.end(), last - std::min<std::ptrdiff_t>(last - first, kLastBoundaries), last);
  }
  std::ranges::sort(places);
  for (const int place : places) {
    if (place > prompt.start + spacing_) add(place);
  }
}

// Returns the position that serves for it.
int CheckpointPlan::add(int position) {
  const auto later = std::ranges::upper_bound(positions_, position);
  if (later != positions_.begin() && position - *std::prev(later) <= spacing_) return *std::prev(later);
  return *positions_.insert(later, position);
}

std::optional<int> CheckpointPlan::promise(int fork, int planned) {
  if (fork > planned) return add(fork);
  const auto later = std::ranges::upper_bound(positions_, fork);
  if (rewinds_ && later != positions_.end() && *later <= planned) return *later;
  return later != positions_.begin() ? std::optional(*std::prev(later)) : std::nullopt;
}

std::vector<int> CheckpointPlan::of_row(int first, int end) const {
  std::vector<int> positions(std::ranges::upper_bound(positions_, first), std::ranges::upper_bound(positions_, end));
  if (std::ssize(positions) > kMaxRowSnapshots) {
    positions.erase(positions.begin() + 1, positions.end() - (kMaxRowSnapshots - 1));
  }
  return positions;
}

void CheckpointPlan::landed(int position) {
  positions_.erase(positions_.begin(), std::ranges::upper_bound(positions_, position));
}

bool CheckpointPlan::includes(int position) const { return std::ranges::binary_search(positions_, position); }

}  // namespace headrace
