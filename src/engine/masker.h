// Enforces the sequences' constraints.
//
// A step's masks depend on the tokens of the step before it. They are worked out as soon as that has landed, while the
// device runs the step as far as its draws.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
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

  // Marks the rows whose draws need masks. If there are any, their step waits for fill_masks().
  void mark_rows(Plan& plan);

  // Takes a row that has landed. Returns false if its constraint threw, so that its tokens were drawn without a mask.
  bool follow(const RowResult& row);

  // Lets the step that waits go on, if there is one. All steps before it must have landed.
  void fill_masks(Backend& backend);

 private:
  // What the host knows of a constrained sequence's lane.
  struct Follower {
    std::shared_ptr<Constraint> constraint;
    int length;
    std::vector<Token> unseen;  // Drawn, but the constraint has not moved past them. The last is the lane's anchor.
    Drafts proposal;
    bool failed = false;
  };

  struct MarkedRow {
    SequenceId sequence;
    int first_mask;
    int drafts;
    Guess guess;
  };

  void fill(const MarkedRow& row, std::span<uint32_t> masks);

  std::map<SequenceId, Follower> followers_;
  std::vector<MarkedRow> marked_;
  int mask_count_ = 0;
  Crew crew_;
};

}  // namespace headrace
