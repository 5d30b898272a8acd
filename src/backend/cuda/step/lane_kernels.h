// The kernels at the two ends of the target's pass, which read and move the lanes.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/sampler/lanes.h"
#include "backend/cuda/step/step_arrays.h"

namespace headrace::cuda {

// Settles the decoding rows from their lanes, and writes the step's rows, tokens, tasks and live counts. Whatever
// `shape` has beyond them is dead. A fence must follow.
void resolve_step(const StepArrays& step, const StepShape& shape, const Lanes& lanes, cudaStream_t stream);

// Accepts each row's drafts as far as its draws agree, moves its lane there, and tells the host.
void commit_step(const StepArrays& step, const StepShape& shape, const Lanes& lanes, cudaStream_t stream);

}  // namespace headrace::cuda
