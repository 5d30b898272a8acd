// A model's blocks as they are on the device.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/residual_mix.h"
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

// A matrix whose results go to MixerMemory::projected, from this channel on.
struct Projection {
  Matrix matrix;
  int first_channel = 0;

  int end_channel() const { return first_channel + matrix.rows; }
};

// up(norm(down(x)))
struct LowRankProjection {
  Matrix down;
  Norm norm;
  Projection up;
};

// A block that mixes tokens: its input projections, the mixer, and the output projection.
struct Mixer {
  std::vector<Projection> inputs;  // One, unless the weights differ in format.
  std::optional<LowRankProjection> low_rank_input;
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
  std::vector<MixSite> mixes;  // None, or one before each layer and one before the head.
  Norm final_norm;
  Matrix head;
};

// Places every weight in `store`, and ties the mixers to `memory`. Throws a SetupError for a block that the kernels
// cannot run.
DeviceModel place_model(const Model& model, const CacheLayout& layout, const MixerMemory& memory, WeightStore& store);

}  // namespace headrace::cuda
