// A model's blocks as they are on the device.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/runtime/views.h"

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
  // The channels of `inputs` that an attention block caches.
  int first_cached = 0;
  int end_cached = 0;
};

struct Layer {
  Norm norm;
  std::variant<Mixer, Mlp, ExpertWeights> body;
};

}  // namespace headrace::cuda
