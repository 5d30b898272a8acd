// Decides what each step runs: events in, plans out, with no device, thread or clock.
//
// Sequences are served oldest first. Each step gives every decoding sequence one token, and spends what is left of its
// token budget on prefill chunks. A sequence starts only when a lane, a state slot and the pages for all its tokens are
// free. When a decoding sequence needs a page and none is free, the youngest gives up its seat and is recomputed later,
// so the oldest always advances. With chunked attention, a row ends where a chunk does, and that chunk's spare pages
// are free again when the row has landed.
//
// Drafts get only the tokens and pages that are spare after all that, and give their pages back before anyone is
// preempted.
//
// Plans run one step ahead of results. Two rules make that safe: a step holds its rows' pages until it lands, and
// preemption waits until no step is in flight, so a result never reaches a sequence that has started over.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backend/step.h"
#include "blocks/cache_layout.h"
#include "core/ids.h"
#include "scheduler/seat.h"
#include "scheduler/sequence.h"

namespace headrace {

struct SchedulerLimits {
  int lanes = 0;
  int step_tokens = 0;
  int pages = 0;
  CacheLayout layout;
  int max_model_len = 0;  // Bounds a drafter's reach.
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

// One sequence's share of a StepResult, into which the spans point.
struct RowResult {
  SequenceId sequence{};
  std::span<const ScoredToken> scored;
  std::span<const ScoredToken> drawn;
  Run run;            // Empty unless the row draws.
  bool last = false;  // The sequence has all that it asked for, and the scheduler has dropped it.
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  // Ids ascend, and so give the order of service. The sequence must fit the arena when it is alone.
  void add(SequenceId id, Demand demand);

  // Valid in every state, and for an id that is gone. Its rows in flight will give no results.
  void remove(SequenceId id);

  // The next step, which counts as in flight from now on; or no rows, if nothing can run before a step lands or a
  // sequence is added.
  Plan plan();

  // Adds drafts to the plan that was just made. There is a wish for each row.
  void add_drafts(Plan& plan, std::span<const DraftWish> wishes);

  // Takes the result of the oldest step in flight.
  std::vector<RowResult> land(const StepResult& result);

  // The prompt and all output that has landed, of a sequence that is running.
  std::span<const Token> tokens(SequenceId id) const { return running_.at(id).tokens(); }

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  int used_pages() const { return seats_.used_pages(); }
  int64_t preemptions() const { return preemptions_; }

  // Whether the oldest step in flight has only decoding rows.
  bool landing_step_only_decodes() const { return in_flight_.front().back().phase == Phase::kDecode; }

  // Whether it has no work. If so, it also checks that every lane and page is free.
  bool idle() const;

 private:
  using Queue = std::map<SequenceId, Sequence>;

  struct RowInFlight {
    SequenceId sequence;
    std::shared_ptr<const Seat> seat;
    std::unique_ptr<const PageList> closed_chunk;
    Phase phase;
    int scored;
    bool draws;
    int drafts = 0;
    bool may_be_last;
  };

  bool make_room();
  void shrink_seats();
  void preempt_youngest();
  bool admit_oldest(Plan& plan);

  int step_tokens_;
  int max_model_len_;
  SeatPool seats_;
  Queue running_;  // Every running sequence is older than every waiting one.
  Queue waiting_;
  std::deque<std::vector<RowInFlight>> in_flight_;
  int64_t preemptions_ = 0;
};

}  // namespace headrace
