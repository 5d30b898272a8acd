#include "scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"
#include "scheduler/step_budget.h"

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
      doubling_context_(limits.doubling_context),
      seats_(limits.lanes, limits.pages, limits.layout),
      cache_(seats_.arena(), limits.spill_pages, seats_.layout()),
      commons_{seats_, cache_, limits.caching} {}

void Scheduler::add(SequenceId id, Demand demand) {
  invariant(!demand.prompt.empty() &&
                seats_.layout().pages_for(std::ssize(demand.prompt) + demand.max_tokens) <= seats_.arena().pages(),
            "a sequence has a prompt and fits the arena");
  const Rank rank{demand.priority, id};
  Entry& entry = entries_.emplace(id, Entry{rank, Sequence(std::move(demand), commons_)}).first->second;
  waiting_.emplace(rank, &entry);
}

void Scheduler::remove(SequenceId id, bool stopped) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  if (seated_.erase(entry.rank) > 0) entry.sequence.leave_seat(stopped);
  waiting_.erase(entry.rank);
  entries_.erase(found);
  audit_if_idle();
}

bool Scheduler::is_absent(const Entry& entry) const { return std::ranges::binary_search(absent_, entry.rank.id); }

Plan Scheduler::plan(std::vector<SequenceId> absent) {
  absent_ = std::move(absent);
  Plan plan;
  if (!make_room() || !admit(plan)) return plan;
  std::vector<RowInFlight> flight;
  plan_rows(plan, flight);
  if (!flight.empty()) in_flight_.push_back(std::move(flight));
  return plan;
}

void Scheduler::plan_rows(Plan& plan, std::vector<RowInFlight>& flight) {
  flight.reserve(seated_.size());
  plan.rows.reserve(seated_.size());
  const auto add_row = [&](Entry& entry, int count) {
    RowInFlight& row = flight.emplace_back(RowInFlight{entry.rank.id, entry.sequence.seat()});
    plan.rows.push_back(entry.sequence.plan_row(count, row.record));
    plan.sequences.push_back(entry.rank.id);
    row.may_be_last = entry.sequence.fully_planned();
  };

  std::vector<Entry*> decoders;
  std::vector<Entry*> readers;
  std::vector<Reading> readings;
  for (const auto& [rank, entry] : seated_) {
    Sequence& sequence = entry->sequence;
    if (sequence.fully_planned() || sequence.import() || is_absent(*entry) || !sequence.make_room()) continue;
    if (sequence.prefilling()) {
      readers.push_back(entry);
      readings.push_back({rank.priority, sequence.position(), sequence.unread(),
                          sequence.seat()->row_length(sequence.position(), sequence.unread())});
    } else if (std::ssize(flight) < step_tokens_) {
      add_row(*decoders.emplace_back(entry), 1);
    }
  }

  const auto decoding = static_cast<int>(flight.size());
  const std::vector<int> shares = share_budget({step_tokens_ - decoding, doubling_context_, decoding > 0}, readings);
  for (size_t index = 0; index < readers.size(); ++index) {
    if (shares[index] == 0) continue;
    add_row(*readers[index], shares[index]);
    readers[index]->sequence.add_checkpoints(plan.rows.back(), flight.back().record);
    readers[index]->sequence.add_export(plan.rows.back(), flight.back().record);
  }
  // Checkpoints in flight hold pages, and a steady run of them could keep out a sequence that waits for pages.
  if (!waiting_.empty() && seats_.has_free_lane()) return;
  for (int index = 0; index < decoding; ++index) {
    decoders[index]->sequence.add_reply_checkpoint(plan.rows[index], flight[index].record);
  }
}

void Scheduler::add_drafts(Plan& plan, std::span<const DraftWish> wishes) {
  int budget = step_tokens_;
  for (const Row& row : plan.rows) budget -= row.token_count();
  for (size_t index = 0; index < wishes.size(); ++index) {
    const DraftWish& wish = wishes[index];
    if (wish.drafts == 0 && wish.proposes == 0) continue;
    Row& row = plan.rows[index];
    Sequence& sequence = entries_.at(plan.sequences[index]).sequence;
    sequence.grant(row, wish, budget, max_model_len_);
    budget -= row.drafts;
    in_flight_.back()[index].record.drafts = row.drafts;
    in_flight_.back()[index].may_be_last = sequence.fully_planned();
  }
}

// Finds each seated sequence the pages for its next row, at the cost of later ones. The last has none to take from, and
// sits out with its caches intact. Returns false if a preemption has to wait for the steps in flight.
bool Scheduler::make_room() {
  for (const auto& [rank, entry] : seated_) {
    while (!entry->sequence.make_room() && rank != seated_.rbegin()->first) {
      if (!in_flight_.empty()) return false;
      shrink_seats();
      if (!entry->sequence.make_room()) preempt_last();
    }
  }
  return true;
}

void Scheduler::shrink_seats() {
  for (const auto& [rank, entry] : seated_) entry->sequence.shrink();
}

void Scheduler::preempt_last() {
  const auto last = std::prev(seated_.end());
  last->second->sequence.leave_seat(false);
  if (last->second->sequence.started()) ++preemptions_;
  waiting_.insert(seated_.extract(last));
}

std::vector<RowResult> Scheduler::land(const StepResult& result) {
  std::vector<RowResult> results;
  results.reserve(in_flight_.front().size());
  std::span<const ScoredToken> all_scored = result.scored;
  std::span<const ScoredToken> all_drawn = result.drawn;
  std::span<const Run> runs = result.runs;
  for (auto& [id, seat, record, may_be_last] : in_flight_.front()) {
    const Run run = record.draws ? take_front(runs, 1).front() : Run{};
    const std::span<const ScoredToken> scored = take_front(all_scored, record.scored);
    const std::span<const ScoredToken> drawn = take_front(all_drawn, run.count);
    const auto found = entries_.find(id);
    if (found == entries_.end()) continue;
    Sequence& sequence = found->second.sequence;
    sequence.land(record, scored, drawn);
    if (record.exported && drawn.front().finite) keep_export(found->second, std::move(*record.exported));
    const bool last = may_be_last && sequence.complete();
    results.push_back({.sequence = id,
                       .finite = std::ranges::all_of(scored.first(record.prompt_scores), &ScoredToken::finite),
                       .prompt = record.draws || last ? sequence.take_scores() : std::vector<ScoredToken>(),
                       .drawn = drawn,
                       .run = run,
                       .last = last,
                       .cached_tokens = sequence.cached_tokens(),
                       .imported_tokens = sequence.imported_tokens()});
    if (last) remove(id);
  }
  in_flight_.pop_front();
  audit_if_idle();
  return results;
}

int Scheduler::cached_prefix(std::string_view salt, std::span<const Token> prompt) const {
  return find({salt, prompt}).position;
}

int Scheduler::running() const {
  return static_cast<int>(
      std::ranges::count_if(seated_, [](const auto& item) { return item.second->sequence.started(); }));
}

void Scheduler::audit_if_idle() {
  if (!idle() || !exports_.empty()) return;
  invariant(seats_.all_free(), "an idle scheduler uses no lane and no page");
  cache_.audit();
}

}  // namespace headrace
