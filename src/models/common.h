// What several families read in the same way.
#pragma once

#include <string_view>

#include "blocks/blocks.h"
#include "checkpoint/config.h"
#include "models/rope.h"
#include "models/weight_source.h"

namespace headrace {

// As at the start of training: rates from 1 to 16 and time steps from 0.001 to 0.1, both by their logarithm.
inline constexpr Range kDummyDecayLogRate{.center = 1.39F, .spread = 1.39F};
inline constexpr Range kDummyDecayBias{.center = -4.6F, .spread = 2.3F};

// `config` is the text model's, which may be inside `outer`. Either may have the quantization_config.
Trunk read_trunk(const Config& outer, const Config& config);

// For a list, such as layer_types, that has one of two words for each layer.
bool is_first_kind(const Config& config, std::string_view key, int layer, std::string_view first,
                   std::string_view second);

struct AttentionVariant {
  int default_head_size = 0;
  bool head_norms = false;
  bool output_gate = false;  // In q_proj, where each head's gate follows its query.
  double rotated_share = 1;  // Of a head's channels. Only a share below 1 yields to partial_rotary_factor.
  double default_theta = kDefaultTheta;
  bool takes_yarn = false;
};

GroupedAttention grouped_attention(const Config& config, const WeightSource& layer, const AttentionVariant& variant);

FeedForward feed_forward(const Config& config, const WeightSource& layer, std::string_view module = "mlp",
                         std::string_view width_key = "intermediate_size");

}  // namespace headrace
