// Divides a step's budget among the prompts that are being read.
//
// The budget counts work, since a token far into a prompt takes many times as long as one at its start. Half of it
// goes to the first prompt in the order of service, and the rest to those with the least left to read, so neither long
// nor short ones starve.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace headrace {

struct Reading {
  int64_t priority = 0;
  int position = 0;
  int remaining = 0;
  int row_limit = 0;  // The most of that which one row can run.
};

struct StepBudget {
  int tokens = 0;
  // The context that makes a token twice as dear as the first one, or 0 if that does not matter.
  int doubling_context = 0;
  bool others_decode = false;
};

// How many tokens each reading gets. They are in the order of service.
std::vector<int> share_budget(const StepBudget& budget, std::span<const Reading> readings);

}  // namespace headrace
