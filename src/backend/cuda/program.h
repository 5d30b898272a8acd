// A model with all the device memory that it runs in.
#pragma once

#include "backend/cuda/device_model.h"
#include "backend/cuda/pass.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/step/step_arrays.h"

namespace headrace::cuda {

struct DrafterMemory {
  PerToken<bf16> tapped;    // The taps side by side.
  PerToken<bf16> features;  // The same memory, if nothing fuses them.
  PerToken<bf16> joint;     // A chain's input.
  PerToken<bf16> slots;     // For each of a block's drafts, the normed stream and then the Markov embedding.
  PerToken<bf16> gated;     // That embedding after its gate.
  PerToken<float> markov_results;
  Seats seats;
};

// None of it outlasts a step.
struct Scratch {
  StepArrays step;
  PassMemory pass;
  MixMemory mixing;         // With attention residuals.
  PerToken<bf16> selected;  // The normed stream of one tile of tasks.
  PerToken<float> logits;   // Of that tile.
  DrafterMemory drafting;
};

// Sized for the largest step of `geometry`. Only the shapes in `model` are read.
Scratch carve_scratch(Carver& carver, const DeviceModel& model, const StepGeometry& geometry);

struct Program : Scratch {
  DeviceModel model;
  Lanes lanes;
};

}  // namespace headrace::cuda
