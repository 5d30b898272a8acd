// The delta-rule mixer between its input and output projections: convolution, gates, recurrence and gated norm.
// headrace::DeltaRule has the equations, and delta_rule/page.h the layout of a state page.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

struct DeltaRuleArgs {
  int heads = 0;
  int key_heads = 0;
  const float* filters = nullptr;         // [query | key | value channels][taps]
  const bf16* decay_up = nullptr;         // [heads * 128][128]. Without it, each head has one decay.
  const bf16* gate_up = nullptr;          // [heads * 128][128]. Without it, the projection holds the whole gate.
  const float* decay_bias = nullptr;      // [heads * 128] or [heads]
  const float* decay_log_rate = nullptr;  // [heads]
  float decay_lower_bound = 0;            // Negative for the bounded form.
  bool silu_gate = false;                 // Otherwise a sigmoid.
  Norm head_norm;

  Arena arena;
  int state_index = 0;  // Which page of a row's state slot is this block's.

  // query | key [key_heads * 128 each] | value [heads * 128] | gate [128 or heads * 128] |
  // decay [128, or heads rounded up to kScaleBlock] | beta [heads]
  PerToken<const bf16> projected;
  PerToken<bf16> out;         // [heads * 128]
  void* workspace = nullptr;  // Undefined on entry.
};

size_t delta_rule_workspace_bytes(int heads, const StepLimits& limits);

// Advances each live row by its tokens, at most kRingTokens, as records that a later position rolls back. Can be
// captured in a graph, and needs no workspace.
void delta_rule_decode(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream);

// Advances each row by its tokens, of which it has at least one. The rows are in the order of their tokens.
// It also writes their snapshots, each of which follows one of its row's tokens, to slots that no row reads or writes.
void delta_rule_prefill(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream);

}  // namespace headrace::cuda
