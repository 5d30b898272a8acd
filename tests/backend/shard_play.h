// A workload with drafts for each of two groups, played by one rank or by ranks that are threads.
#pragma once

#include <string>
#include <vector>

#include "backend/rig.h"

namespace headrace::testing {

struct Outcome {
  Scores scores, drafts;
};

// One after the other.
std::vector<Outcome> play_on_one_cpu(const Model& model);

// Returns each group's outcome, which all its members must have to the bit.
std::vector<Outcome> play_ranks(Device device, const Model& model, const RankLayout& layout,
                                Poison poison = Poison::kNan);

std::string describe(const RankLayout& layout);

}  // namespace headrace::testing
