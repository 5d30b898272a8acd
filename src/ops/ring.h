// How a slot's ring starts, and which positions it can continue from.
#pragma once

#include "delta_rule/pool.h"

namespace headrace::ops {

// Its records change nothing. However many of them a row replays, it starts from the state that the slot holds, so the
// row's position may be any. Zeroed records would wipe that state.
const delta_rule::Ring& neutral_ring();

// Throws InvalidArgument if a row's position does not fit the ring that it reads. For the CPU's memory only.
void check_positions(const delta_rule::Operation& operation);

}  // namespace headrace::ops
