// Learns what drafts add to the time of a decoding step, on this device and at each load.
//
// Costs are in units of a plain step with as many rows, and are measured against one that has just run. They so hold
// while contexts grow and while the machine's speed drifts.
#pragma once

#include <array>

#include "engine/size_class.h"

namespace headrace {

struct StepShape {
  int rows = 0;
  int drafts = 0;  // Of all rows together.
  int passes = 0;  // Of the neural drafter.
};

class StepCosts {
 public:
  // What a step costs beyond a plain one.
  double extra(const StepShape& shape) const;

  // Whether steps with this many rows have gone so long without a plain one that nothing is being learnt.
  bool needs_plain_step(int rows) const;

  // Takes each step that only decodes, in order, with how many of its drafts there were to verify.
  void record(const StepShape& shape, int verified, double seconds);

 private:
  // A running least-squares fit of cost = price * amount.
  struct Price {
    double value;
    double evidence = 0;

    void correct(double amount, double error);
  };

  // What is known of steps with one class of row counts.
  struct Load {
    Load() { drafts.fill({kFirstDraftPrice}); }

    std::array<Price, kSizeClasses> drafts;  // Of a draft for every row, by the class of the step's drafts.
    Price pass{kFirstPassPrice};
    int steps_since_plain = 0;
    int patience = kFirstPatience;
  };

  // Until they are measured, prices are those of a mixture of experts that is bound by memory.
  static constexpr double kFirstDraftPrice = 0.4;
  static constexpr double kFirstPassPrice = 0.1;
  static constexpr int kFirstPatience = 4;

  void record_plain(int rows, double seconds);

  std::array<Load, kSizeClasses> loads_;
  int plain_rows_ = 0;  // Of the latest plain step, or 0 if that is too long ago.
  int plain_age_ = 0;
  double plain_seconds_ = 0;
};

}  // namespace headrace
