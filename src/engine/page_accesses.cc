#include "engine/page_accesses.h"

#include <algorithm>
#include <span>
#include <utility>

namespace headrace {
namespace {

constexpr int kStepTimePerTurnTime = 2;
constexpr std::chrono::milliseconds kShortestTurn{2};
constexpr std::chrono::milliseconds kLongestTurn{50};

}  // namespace

void PageAccesses::take_turn(Groups& groups, Clock::duration step_time) {
  const Clock::time_point end =
      Clock::now() + std::clamp<Clock::duration>(step_time / kStepTimePerTurnTime, kShortestTurn, kLongestTurn);
  while (!empty() && Clock::now() < end) do_next_page(groups);
}

void PageAccesses::do_next_page(Groups& groups) {
  PageAccess& access = queue_.front();
  const size_t size = access.bytes.size() / access.pages.size();
  const bool is_open = groups.access_page(access.handover, access.pages[done_pages_],
                                          std::span(access.bytes).subspan(done_pages_ * size, size));
  if (is_open && ++done_pages_ < access.pages.size()) return;
  access.done(is_open ? std::optional(std::move(access.bytes)) : std::nullopt);
  queue_.pop_front();
  done_pages_ = 0;
}

}  // namespace headrace
