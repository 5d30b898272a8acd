// Decides what each step runs: events in, plans out, with no device, thread or clock.
//
// The order of service is by priority, and then by age. A sequence sits down when a lane is free and the pages for all
// its tokens are available, and starts from the longest prefix that the cache has. Each step gives every decoding
// sequence one token, and divides what is left of its budget among the prompts. When a sequence needs a page and none
// is available, the last in the order gives up its seat, so the first always advances. With chunked attention, a row
// ends where a chunk does.
//
// Checkpoints and then drafts get only the pages that are spare after all that, and give them back before anyone is
// preempted.
//
// Plans run one step ahead of results. Preemption waits until no step is in flight, so a result never reaches a
// sequence that has started over.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/step.h"
#include "blocks/cache_layout.h"
#include "core/ids.h"
#include "scheduler/checkpoint_plan.h"
#include "scheduler/handover.h"
#include "scheduler/prefix_cache.h"
#include "scheduler/seat.h"
#include "scheduler/sequence.h"

namespace headrace {

struct SchedulerLimits {
  int lanes = 0;
  int step_tokens = 0;
  int pages = 0;
  CacheLayout layout;
  int max_model_len = 0;  // Bounds a drafter's reach.
  int spill_pages = 0;
  std::optional<CachePolicy> caching;
  int doubling_context = 0;  // See StepBudget.
};

// A sequence that starts or resumes in a lane.
struct Admission {
  SequenceId sequence{};
  Lane lane{};
  std::span<const Token> prompt;
  std::span<const Token> output;
};

// Its spans last until the scheduler next changes.
struct Plan {
  std::vector<Admission> admissions;
  std::vector<Row> rows;
  std::vector<SequenceId> sequences;  // Of the rows.
};

// One sequence's share of a StepResult, into which the span points.
struct RowResult {
  SequenceId sequence{};
  bool finite = true;               // Whether the row's prompt logprobs are.
  std::vector<ScoredToken> prompt;  // All prompt logprobs, with the row that ends the prompt.
  std::span<const ScoredToken> drawn;
  Run run;            // Empty unless the row draws.
  bool last = false;  // The sequence has all that it asked for, and the scheduler has dropped it.
  int cached_tokens = 0;
  int imported_tokens = 0;  // Of those.
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  // Ids ascend, and so give the age. The sequence must fit the arena when it is alone.
  void add(SequenceId id, Demand demand);

  // Valid in every state, and for an id that is gone. Its rows in flight will give no results. `stopped` says that its
  // lane stopped at the last token that has landed.
  void remove(SequenceId id, bool stopped = false);

  // The next step, which counts as in flight from now on; or no rows, if nothing can run before a step lands, a
  // sequence is added or removed, or a handover is closed. It may have admissions even so. The `absent`, in ascending
  // order, get no row and no new seat.
  Plan plan(std::vector<SequenceId> absent = {});

  // Adds drafts to the plan that was just made. There is a wish for each row.
  void add_drafts(Plan& plan, std::span<const DraftWish> wishes);

  // The copies that must come before that plan's step.
  std::vector<PageCopy> take_copies() { return seats_.arena().take_copies(); }

  // Takes the result of the oldest step in flight.
  std::vector<RowResult> land(const StepResult& result);

  // How many of a prompt's tokens would come from the cache. It changes nothing.
  int cached_prefix(std::string_view salt, std::span<const Token> prompt) const;

  void clear_cache() { cache_.clear(); }

  // The imports that planning has opened, and the exports that landing has. Their pages are ready after take_copies().
  std::vector<Handover> take_handovers() { return std::exchange(handovers_, {}); }
  bool is_open(HandoverId id) const;
  void close(HandoverId id, bool is_complete);

  // The prompt and all output that has landed.
  std::span<const Token> tokens(SequenceId id) const { return entries_.at(id).sequence.tokens(); }

  // A sequence that has a seat still counts as waiting until its first row.
  int running() const;
  int waiting() const { return static_cast<int>(entries_.size()) - running(); }
  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  int used_pages() const { return seats_.arena().used_pages(); }
  int cached_pages() const { return seats_.arena().cached_pages(); }
  int spilled_pages() const { return cache_.spilled_pages(); }
  int64_t preemptions() const { return preemptions_; }

  bool idle() const { return entries_.empty() && in_flight_.empty(); }

 private:
  struct Rank {
    int64_t priority;
    SequenceId id;

    auto operator<=>(const Rank&) const = default;
  };

  struct Awaited {
    SequenceId leader;
    int checkpoint;
  };

  struct Entry {
    Rank rank;
    Sequence sequence;
    std::optional<Awaited> awaited;  // While it waits for another sequence to compute their common prefix.
    int needed_pages = 0;            // What it needed when they were last too few.
  };

  using Queue = std::map<Rank, Entry*>;

  struct RowInFlight {
    SequenceId sequence;
    std::shared_ptr<const Seat> seat;
    RowRecord record;
    bool may_be_last = false;
  };

  enum class Attempt : uint8_t { kSeated, kFollows, kNoRoom };

  bool is_absent(const Entry& entry) const;
  bool make_room();
  void shrink_seats();
  void preempt_last();
  void plan_rows(Plan& plan, std::vector<RowInFlight>& flight);
  void audit_if_idle();

  // In admission.cc.
  bool admit(Plan& plan);
  void overtake(Queue::iterator blocked, Plan& plan);
  Attempt try_to_seat(Entry& entry, Plan& plan);
  bool is_following(Entry& entry) const;
  bool find_leader(Entry& entry, const Match& match);
  Match find(const Prefix& prefix) const;

  // In handover.cc.
  void keep_export(const Entry& entry, Caches caches);

  int step_tokens_;
  int max_model_len_;
  int doubling_context_;
  SeatPool seats_;
  PrefixCache cache_;
  Commons commons_;
  std::unordered_map<SequenceId, Entry> entries_;
  Queue seated_;
  Queue waiting_;
  std::deque<std::vector<RowInFlight>> in_flight_;
  std::unordered_map<SequenceId, Caches> exports_;
  std::vector<Handover> handovers_;
  std::vector<SequenceId> absent_;
  int64_t preemptions_ = 0;
};

}  // namespace headrace
