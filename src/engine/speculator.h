// The draft policy: each step gets the drafts that promise the most tokens for its time, which may be none.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/acceptance.h"
#include "engine/draft_policy.h"
#include "engine/forecast.h"
#include "engine/speculation.h"
#include "engine/step_costs.h"

namespace headrace {

class Speculator : public DraftPolicy {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Speculator(const Speculation& speculation, std::function<Time()> now = std::chrono::steady_clock::now);

  std::vector<DraftWish> wish(const Plan& plan, const Scheduler& scheduler) override;
  void launched(const Plan& plan) override;
  void landed(std::span<const RowResult> rows) override;
  void remove(SequenceId id) override { forecasts_.erase(id); }

 private:
  void read_tokens(const Plan& plan, const Scheduler& scheduler);
  int wish_proposals(const Plan& plan, std::span<DraftWish> wishes);
  void wish_drafts(const Plan& plan, const Scheduler& scheduler, StepShape shape, std::span<DraftWish> wishes);

  bool probing() const { return steps_ >= next_probe_; }
  double cost(const StepShape& shape) const;
  int passes(int proposes) const;

  Speculation speculation_;
  std::function<Time()> now_;
  Acceptance acceptance_;
  std::map<SequenceId, Forecast> forecasts_;
  StepCosts costs_;
  std::deque<std::optional<StepShape>> in_flight_;  // Empty for a step with a prefill row.
  Time started_;                                    // When the oldest of them could start.
  int64_t steps_ = 0;
  int64_t next_probe_ = 0;
};

}  // namespace headrace
