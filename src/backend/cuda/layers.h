// A model's blocks as they are on the device.
#pragma once

#include <variant>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/runtime/views.h"
#include "backend/cuda/weights/weight_store.h"
#include "blocks/cache_layout.h"
#include "blocks/model.h"

namespace headrace::cuda {

// Where a mixer finds its memory.
struct MixerMemory {
  Arena arena;
  PerToken<bf16> projected;
  PerToken<bf16> mixed;
  StepLimits limits;
  void* workspace = nullptr;
};

// A block that mixes tokens: all its input projections as one matrix, the mixer, and the output projection.
struct Mixer {
  Matrix input;
  std::variant<DeltaRuleArgs, LatentAttentionArgs, GroupedAttentionArgs> args;
  Matrix output;
};

struct Layer {
  Norm norm;
  std::variant<Mixer, Mlp, ExpertWeights> body;
};

struct DeviceModel {
  int hidden = 0;
  int vocabulary = 0;
  Matrix embedding;
  std::vector<Layer> layers;
  Norm final_norm;
  Matrix head;
};

// Places every weight in `store`, and ties the mixers to `memory`. Throws a SetupError for a block that the kernels
// cannot run.
DeviceModel place_model(const Model& model, const CacheLayout& layout, const MixerMemory& memory, WeightStore& store);

}  // namespace headrace::cuda
