// The pool operations of delta_rule/pool.h on the current GPU. They read no device memory on the host, allocate nothing
// and can be captured in a graph.
#pragma once

#include <cuda_runtime_api.h>

#include "delta_rule/pool.h"

namespace headrace::cuda::delta_rule {

using namespace headrace::delta_rule;

void decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream);

size_t prefill_workspace_bytes(int heads, int rows, int tokens, int snapshots);

// The workspace is undefined on entry, and aligned to 256 bytes.
void prefill(const Operation& operation, const Snapshots& snapshots, void* workspace, cudaStream_t stream);

}  // namespace headrace::cuda::delta_rule
