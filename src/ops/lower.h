// Checks the caller's tensors, and turns them into the kernels' views. Everything here throws InvalidArgument.
#pragma once

#include "delta_rule/pool.h"
#include "headrace/ops.h"

namespace headrace::ops {

struct Decode {
  delta_rule::Operation operation;
  delta_rule::TokenStates token_states;
};

struct Prefill {
  delta_rule::Operation operation;
  delta_rule::Snapshots snapshots;
};

Decode lower_decode(const Tokens& tokens, const States& states, const TokenStates& token_states);
Decode lower_flush(const States& states);
Prefill lower_prefill(const Tokens& tokens, const States& states, const Snapshots& snapshots);
void* lower_workspace(const Tensor& workspace, int64_t bytes, int device);

}  // namespace headrace::ops
