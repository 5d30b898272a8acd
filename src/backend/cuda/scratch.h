#pragma once

#include <cstddef>

#include "backend/cuda/layers.h"
#include "backend/cuda/narrow/narrow_stream.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/step_buffer.h"

namespace headrace::cuda {

// All device memory that a step may need besides weights, lanes and the arena. None of it outlasts a step.
struct Scratch {
  StepArrays step;
  PerToken<float> residual;
  MixMemory mixing;          // With attention residuals.
  PerToken<float> low_rank;  // Between the two matrices of a LowRankProjection.
  PerToken<bf16> projected;  // A mixer's input.
  PerToken<bf16> mixed;      // A mixer's output.
  PerToken<float> selected;  // The residual stream of one tile of tasks.
  PerToken<float> logits;    // Of that tile.
  void* narrow_state = nullptr;
  void* low_rank_state = nullptr;
  void* workspace = nullptr;  // Each call has all of it in turn.
};

// Sized for the largest step of `geometry`. Only the shapes in `model` are read.
Scratch carve_scratch(Carver& carver, const DeviceModel& model, const StepGeometry& geometry);

}  // namespace headrace::cuda
