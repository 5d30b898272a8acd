// Reads and writes the pages of handovers between steps.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <utility>

#include "engine/engine.h"
#include "engine/groups.h"

namespace headrace {

// No step can run meanwhile, so each turn is short beside the steps before it. Decoding keeps its pace that way, and
// a server whose steps prefill for long still gets rid of what they make.
class PageAccesses {
 public:
  using Clock = std::chrono::steady_clock;

  void add(PageAccess access) { queue_.push_back(std::move(access)); }
  bool empty() const { return queue_.empty(); }

  // No step may be in flight. `step_time` is how long the last one took.
  void take_turn(Groups& groups, Clock::duration step_time);

 private:
  void do_next_page(Groups& groups);

  std::deque<PageAccess> queue_;
  size_t done_pages_ = 0;  // Of the first.
};

}  // namespace headrace
