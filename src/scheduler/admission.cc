// The part of the scheduler that gives seats to waiting sequences.
#include <algorithm>
#include <iterator>
#include <optional>

#include "scheduler/scheduler.h"

namespace headrace {
namespace {

// Waiting for another sequence takes a step or two, which only a common prefix of this many spacings is worth.
constexpr int kSpacingsWorthWaitingFor = 4;

// Those that overtake a sequence take at most this part of the arena, and are among so many behind it.
constexpr int kOvertakersShare = 8;
constexpr int kOvertakingDistance = 256;

}  // namespace

// Returns false if a preemption has to wait for the steps in flight.
bool Scheduler::admit(Plan& plan) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const Attempt attempt = try_to_seat(*next->second, plan);
    if (attempt == Attempt::kSeated) {
      seated_.insert(waiting_.extract(next++));
    } else if (attempt == Attempt::kFollows) {
      ++next;
    } else if (seated_.empty() || seated_.rbegin()->first.priority <= next->first.priority) {
      overtake(next, plan);
      break;
    } else if (in_flight_.empty()) {
      preempt_last();
    } else {
      return !plan.admissions.empty();
    }
  }
  return true;
}

// Small sequences pass one that waits for pages, but leave it enough to start once those before it have ended.
void Scheduler::overtake(Queue::iterator blocked, Plan& plan) {
  if (!seats_.has_free_lane()) return;
  const PageArena& arena = seats_.arena();
  int allowance = std::min(arena.pages() - blocked->second->sequence.pages_to_sit(), arena.pages() / kOvertakersShare);
  for (auto later = seated_.upper_bound(blocked->first); later != seated_.end(); ++later) {
    allowance -= later->second->sequence.pages_to_sit();
  }
  auto next = std::next(blocked);
  for (int distance = 0; distance < kOvertakingDistance; ++distance) {
    if (next == waiting_.end() || next->first.priority != blocked->first.priority) return;
    const auto candidate = next++;
    const int pages = candidate->second->sequence.pages_to_sit();
    if (pages > allowance || try_to_seat(*candidate->second, plan) != Attempt::kSeated) continue;
    allowance -= pages;
    seated_.insert(waiting_.extract(candidate));
  }
}

Scheduler::Attempt Scheduler::try_to_seat(Entry& entry, Plan& plan) {
  if (is_absent(entry) || is_following(entry)) return Attempt::kFollows;
  const int available = seats_.arena().available_pages();
  if (!seats_.has_free_lane() || available < entry.needed_pages) return Attempt::kNoRoom;
  Sequence& sequence = entry.sequence;
  const Match match = find(sequence.wanted_prefix());
  if (find_leader(entry, match)) return Attempt::kFollows;
  if (const int needed = sequence.pages_to_sit() - match.pages_in_use; available < needed) {
    entry.needed_pages = needed;
    return Attempt::kNoRoom;
  }
  entry.needed_pages = 0;
  sequence.sit(entry.rank.id, match);
  if (sequence.import()) handovers_.push_back(*sequence.import());
  plan.admissions.push_back({entry.rank.id, sequence.seat()->lane(), sequence.prompt(), sequence.output()});
  return Attempt::kSeated;
}

bool Scheduler::is_following(Entry& entry) const {
  if (!entry.awaited) return false;
  const auto leader = entries_.find(entry.awaited->leader);
  if (leader == entries_.end() || !leader->second.sequence.owes(entry.awaited->checkpoint)) entry.awaited.reset();
  return entry.awaited.has_value();
}

// A leader with a lower priority or much more to read would get too little of the budget.
bool Scheduler::find_leader(Entry& entry, const Match& match) {
  if (!commons_.policy) return false;
  const Prefix prefix = entry.sequence.wanted_prefix();
  int position = match.position + kSpacingsWorthWaitingFor * commons_.policy->spacing;
  for (const auto& [rank, leader] : seated_) {
    if (rank.priority > entry.rank.priority) break;
    Sequence& sequence = leader->sequence;
    if (!sequence.owes_any() || sequence.unread() - step_tokens_ > entry.sequence.length() - match.position) continue;
    if (const std::optional<int> checkpoint = sequence.promise(prefix, position)) {
      entry.awaited = {rank.id, *checkpoint};
      position = *checkpoint;
    }
  }
  return entry.awaited.has_value();
}

Match Scheduler::find(const Prefix& prefix) const {
  return commons_.policy ? cache_.find(prefix, commons_.policy->spacing) : Match{};
}

}  // namespace headrace
