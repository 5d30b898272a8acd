// The target's part of the step in Program::step, in two halves between which masks can arrive. For a step that only
// decodes, each can be captured in a graph, which then serves any such step within `shape`.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/program.h"

namespace headrace::cuda {

// From the lanes to the logits of the first tile of tasks.
void queue_forward(const Program& program, const StepShape& shape, cudaStream_t stream);

// The draws, the commit, and the drafter's context.
void queue_verdict(const Program& program, const StepShape& shape, cudaStream_t stream);

}  // namespace headrace::cuda
