// The blocks that DeepSeek-V3 introduced, which all Kimi models share.
#pragma once

#include <vector>

#include "blocks/blocks.h"
#include "checkpoint/config.h"
#include "models/weight_source.h"

namespace headrace {

// Without positions and without a gate.
LatentAttention latent_attention(const Config& config, const WeightSource& layer);

LatentAttention rotary_latent_attention(const Config& config, const WeightSource& layer);

// The families' config keys for a mixture of experts.
struct MixtureKeys {
  std::string_view active, shared, renormalize, groups;
};

// Puts a sigmoid router, with its bias, and the shared expert beside the routed experts.
Experts sigmoid_experts(const Config& config, const MixtureKeys& keys, const WeightSource& layer,
                        const WeightSource& mixture, std::vector<GatedMlp> routed);

}  // namespace headrace
