#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/layers.h"
#include "backend/cuda/sampler/sample.h"
#include "backend/cuda/scratch.h"
#include "backend/cuda/step_buffer.h"

namespace headrace::cuda {

// A model with all the memory that it runs in.
struct Program {
  DeviceModel model;
  Scratch scratch;
  Lanes lanes;
  int tile_tasks = 0;
};

// Queues the kernels of the step in program.scratch.step, from its tokens to its results. A step that only decodes can
// be captured in a graph, which then serves any such step with no more rows.
void queue_step(const Program& program, const StepShape& shape, cudaStream_t stream);

}  // namespace headrace::cuda
