// Says which drafts are worth their cost. Whatever it says, the output stays the same.
#pragma once

#include <span>
#include <vector>

#include "core/ids.h"
#include "scheduler/scheduler.h"

namespace headrace {

class DraftPolicy {
 public:
  DraftPolicy() = default;
  DraftPolicy(const DraftPolicy&) = delete;
  DraftPolicy& operator=(const DraftPolicy&) = delete;
  virtual ~DraftPolicy() = default;

  // A wish for each row of a plan that has no drafts yet.
  virtual std::vector<DraftWish> wish(const Plan& plan, const Scheduler& scheduler) = 0;

  // The same plan, with what was granted.
  virtual void launched(const Plan& plan) = 0;

  // The oldest step in flight has just landed.
  virtual void landed(std::span<const RowResult> rows) = 0;

  // Valid for any id.
  virtual void remove(SequenceId id) = 0;
};

}  // namespace headrace
