#include "scheduler/scheduler.h"

#include <iterator>
#include <utility>

#include "core/error.h"

namespace headrace {
namespace {

template <typename T>
std::span<const T> take_front(std::span<const T>& values, size_t count) {
  invariant(count <= values.size(), "a step's result has all that its rows asked for");
  return std::exchange(values, values.subspan(count)).first(count);
}

}  // namespace

Scheduler::Scheduler(const SchedulerLimits& limits)
    : step_tokens_(limits.step_tokens),
      max_model_len_(limits.max_model_len),
      seats_(limits.lanes, limits.pages, limits.layout) {}

void Scheduler::add(SequenceId id, Demand demand) {
  invariant(!demand.prompt.empty() && seats_.could_hold(std::ssize(demand.prompt) + demand.max_tokens),
            "a sequence has a prompt and fits the arena");
  waiting_.emplace_hint(waiting_.end(), id, std::move(demand));
}

void Scheduler::remove(SequenceId id) {
  running_.erase(id);
  waiting_.erase(id);
}

// A prefill that does not finish ends the step, so only the youngest running sequence is ever part way through one.
// The order of age therefore puts the decoding rows first.
Plan Scheduler::plan() {
  Plan plan;
  if (!make_room()) return plan;

  std::vector<RowInFlight> flight;
  flight.reserve(running_.size());
  plan.rows.reserve(running_.size());
  int budget = step_tokens_;
  const auto add_row = [&](SequenceId id, Sequence& sequence) {
    auto [row, closed_chunk] = sequence.plan_row(budget);
    plan.rows.push_back(row);
    plan.sequences.push_back(id);
    budget = sequence.prefilling() ? 0 : budget - row.token_count();
    flight.push_back({.sequence = id,
                      .seat = sequence.seat(),
                      .closed_chunk = std::move(closed_chunk),
                      .phase = row.phase,
                      .scored = static_cast<int>(row.scored.size()),
                      .draws = row.draws,
                      .may_be_last = sequence.fully_planned()});
  };
  for (auto& [id, sequence] : running_) {
    if (budget > 0 && !sequence.fully_planned() && sequence.make_room()) add_row(id, sequence);
  }
  while (budget > 0 && admit_oldest(plan)) add_row(running_.rbegin()->first, running_.rbegin()->second);

  if (!flight.empty()) in_flight_.push_back(std::move(flight));
  return plan;
}

void Scheduler::add_drafts(Plan& plan, std::span<const DraftWish> wishes) {
  int budget = step_tokens_;
  for (const Row& row : plan.rows) budget -= row.token_count();
  for (size_t index = 0; index < wishes.size(); ++index) {
    const DraftWish& wish = wishes[index];
    if (wish.drafts == 0 && wish.proposes == 0) continue;
    Row& row = plan.rows[index];
    Sequence& sequence = running_.at(plan.sequences[index]);
    sequence.grant(row, wish, budget, max_model_len_);
    budget -= row.drafts;
    in_flight_.back()[index].drafts = row.drafts;
    in_flight_.back()[index].may_be_last = sequence.fully_planned();
  }
}

// Finds each running sequence the pages for its next row, at the cost of younger ones. The youngest has none to take
// from, and sits out with its caches intact. Returns false if a preemption has to wait for the steps in flight.
bool Scheduler::make_room() {
  for (auto& [id, sequence] : running_) {
    while (!sequence.make_room() && id != running_.rbegin()->first) {
      if (!in_flight_.empty()) return false;
      shrink_seats();
      if (!sequence.make_room()) preempt_youngest();
    }
  }
  return true;
}

void Scheduler::shrink_seats() {
  for (auto& [id, sequence] : running_) sequence.shrink();
}

void Scheduler::preempt_youngest() {
  const auto youngest = std::prev(running_.end());
  youngest->second.leave_seat();
  waiting_.insert(running_.extract(youngest));
  ++preemptions_;
}

bool Scheduler::admit_oldest(Plan& plan) {
  if (waiting_.empty()) return false;
  auto& [id, sequence] = *waiting_.begin();
  std::shared_ptr<Seat> seat = seats_.take(sequence.length());
  if (!seat) return false;
  plan.admissions.push_back({id, seat->lane(), sequence.prompt(), sequence.output()});
  sequence.sit(std::move(seat));
  running_.insert(waiting_.extract(waiting_.begin()));
  return true;
}

std::vector<RowResult> Scheduler::land(const StepResult& result) {
  std::vector<RowResult> results;
  results.reserve(in_flight_.front().size());
  std::span<const ScoredToken> scored = result.scored;
  std::span<const ScoredToken> drawn = result.drawn;
  std::span<const Run> runs = result.runs;
  for (const RowInFlight& row : in_flight_.front()) {
    const Run run = row.draws ? take_front(runs, 1).front() : Run{};
    RowResult share{row.sequence, take_front(scored, row.scored), take_front(drawn, run.count), run};
    const auto found = running_.find(row.sequence);
    if (found == running_.end()) continue;
    if (row.draws) found->second.land(row.drafts, share.drawn);
    share.last = row.may_be_last && found->second.complete();
    if (share.last) running_.erase(found);
    results.push_back(share);
  }
  in_flight_.pop_front();
  return results;
}

bool Scheduler::idle() const {
  if (!running_.empty() || !waiting_.empty() || !in_flight_.empty()) return false;
  invariant(seats_.all_free(), "an idle scheduler holds no lane and no page");
  return true;
}

}  // namespace headrace
