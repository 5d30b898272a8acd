// Ends an output whose masks take an unreasonable time. The engine keeps those that are only slow out of the way.
#pragma once

#include <memory>

#include "core/constraint.h"

namespace headrace {

enum class MaskTime : bool {
  kGradual,  // No mask takes much longer than those before it.
  kUnknown,  // Each is worked out on a thread that can be left behind.
};

// The result throws a GrammarError once the constraint has used up its time.
std::shared_ptr<Constraint> guard_time(std::shared_ptr<Constraint> constraint, MaskTime mask_time);

}  // namespace headrace
