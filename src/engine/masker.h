// Enforces the sequences' constraints.
//
// A step's masks depend on the tokens of the step before it. They are worked out as soon as that has landed, while the
// device runs the step as far as its draws. A step thus waits for its slowest mask, so a sequence whose masks have been
// slow gets each one ahead, on other threads, and sits out the steps until it is ready.
#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "core/constraint.h"
#include "core/ids.h"
#include "engine/crew.h"
#include "scheduler/scheduler.h"

namespace headrace {

class Masker {
 public:
  void add(SequenceId id, std::shared_ptr<Constraint> constraint, int prompt_length);
  void remove(SequenceId id) { followers_.erase(id); }

  // The sequences that the next step must do without, in ascending order. If the device `is_idle`, it waits a moment
  // for the masks that are being worked out ahead.
  std::vector<SequenceId> absentees(bool is_idle);
  bool works_ahead() const { return ahead_.valid(); }

  // Takes the drafts from rows whose one mask has been worked out ahead.
  void limit_drafts(const Plan& plan, std::span<DraftWish> wishes) const;

  // Marks the rows whose draws need masks. If there are any, their step waits for fill_masks().
  void mark_rows(Plan& plan);

  // Takes a row that has landed. Returns false if its constraint threw, so that its tokens were drawn without a mask.
  bool follow(const RowResult& row);

  // Lets the step that waits go on, if there is one. All steps before it must have landed.
  void fill_masks(Backend& backend);

 private:
  using Clock = std::chrono::steady_clock;

  // A sequence earns time with each token, and can save up so much. Its masks are slow while it is in debt.
  static constexpr std::chrono::milliseconds kEarnedPerToken{1};
  static constexpr std::chrono::milliseconds kMostSaved{50};

  // What the host knows of a constrained sequence's lane.
  struct Follower {
    // `masks` has room for `count`, of which those past the drafts' are left as they are.
    void fill(std::span<const Token> drafts, std::span<uint32_t> masks, int count);

    std::shared_ptr<Constraint> constraint;
    int length;
    std::vector<Token> unseen;  // Drawn, but the constraint has not moved past them. The last is the lane's anchor.
    Drafts proposal;
    bool failed = false;
    int rows_in_flight = 0;
    Clock::duration saved = kMostSaved;
    std::vector<uint32_t> mask_ahead;
  };

  struct MarkedRow {
    SequenceId sequence;
    int first_mask;
    int drafts;
    Guess guess;
    std::vector<uint32_t> mask_ahead;
  };

  void fill(const MarkedRow& row, std::span<uint32_t> masks);
  void work_ahead(std::vector<std::weak_ptr<Follower>> due);

  Crew crew_;
  Crew crew_ahead_;
  std::future<void> ahead_;    // Its end is awaited after the followers have gone, which cuts it short.
  std::set<SequenceId> lent_;  // Until then, only its threads may touch these followers.
  std::map<SequenceId, std::shared_ptr<Follower>> followers_;
  std::vector<MarkedRow> marked_;
  int mask_count_ = 0;
  size_t mask_words_ = 0;
};

}  // namespace headrace
