// The operations of delta_rule/pool.h on the CPU. They return when all is written. Their results depend neither on the
// threads, nor on the other rows, nor on how a sequence with fp32 states is cut into calls.
#pragma once

#include "backend/cpu/thread_pool.h"
#include "delta_rule/pool.h"

namespace headrace::cpu::delta_rule {

using headrace::delta_rule::Operation;
using headrace::delta_rule::Snapshots;
using headrace::delta_rule::TokenStates;

void decode(const Operation& operation, const TokenStates& token_states, ThreadPool& threads);
void prefill(const Operation& operation, const Snapshots& snapshots, ThreadPool& threads);

}  // namespace headrace::cpu::delta_rule
