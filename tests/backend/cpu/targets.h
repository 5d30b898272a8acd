#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <set>
#include <string>

#include "backend/cpu/kernels/vector.h"

namespace headrace::cpu {

// Calls `test` on each instruction set that is compiled in and that this processor has.
template <typename Test>
void for_each_target(Test test) {
  std::set<std::string> seen;
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    if (!seen.insert(vector_target()).second) continue;
    SCOPED_TRACE(vector_target());
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace headrace::cpu
