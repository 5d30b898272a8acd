// The arithmetic of the delta rule for one head, on one thread.
#pragma once

#include <cstddef>
#include <span>

#include "delta_rule/pool.h"

namespace headrace::cpu::delta_rule {

using headrace::delta_rule::kHeadSize;
using headrace::delta_rule::kRingTokens;
using headrace::delta_rule::Operation;
using headrace::delta_rule::Record;
using headrace::delta_rule::Type;

// A head's state for the length of a call.
struct alignas(64) State {
  float rows[kHeadSize][kHeadSize];  // [value][key]
};

// Reads a checkpoint, or zeros if it is null, and replays the records that follow it.
void restore(const std::byte* checkpoint, Type type, std::span<const Record> records, State& state);

void save(const State& state, Type type, std::byte* checkpoint);

// Runs as many tokens as there are `records`, at most kRingTokens, and writes their outputs and their records.
void recur(const Operation& operation, int head, int first_token, std::span<Record> records, State& state);

}  // namespace headrace::cpu::delta_rule
