#pragma once

#include "cli/flags.h"

namespace headrace {

// The flags of vLLM and trtllm-serve that do nothing here. One that tunes their internals, or asks for what is always
// so, is logged. One that asks for a missing feature is refused, as is every flag that is not declared.
void add_foreign_flags(Flags& flags);

}  // namespace headrace
