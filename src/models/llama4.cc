// The text model of Llama 4. Three layers in four rotate their queries and keys and attend within fixed chunks. The
// fourth has no positions and attends to everything, with queries that grow along the sequence. Some or all of the
// feed-forward networks are mixtures of experts, whose router scales an expert's input.
#include <algorithm>

#include "models/common.h"
#include "models/families.h"

namespace headrace {
namespace {

constexpr AttentionVariant kAttention{.default_head_size = 128, .default_theta = 500'000};
constexpr int kDefaultSpan = 8192;  // Of a chunk, and of a step in the temperature.

// Despite its name, no_rope_layers has a 1 for each layer that rotates.
bool rotates(const Config& config, int layer) {
  const auto list = config.find<std::vector<int>>("no_rope_layers").value_or(std::vector<int>());
  if (list.empty()) {
    const int published = config.integer("nope_layer_interval", 1, kMaxLayers, 4);
    return (layer + 1) % config.integer("no_rope_layer_interval", 1, kMaxLayers, published) != 0;
  }
  if (layer >= std::ssize(list)) config.refuse("no_rope_layers", "but must have an entry for each layer");
  return list[layer] != 0;
}

int chunk_size(const Config& config, int layer) {
  const bool is_chunked = config.has("layer_types")
                              ? is_first_kind(config, "layer_types", layer, "chunked_attention", "full_attention")
                              : rotates(config, layer);
  if (!is_chunked || config.is_null("attention_chunk_size")) return 0;
  return config.integer("attention_chunk_size", 1, kMaxPositions, kDefaultSpan);
}

GroupedAttention attention(const Config& config, const WeightSource& layer, int index) {
  GroupedAttention block = grouped_attention(config, layer, kAttention);
  block.chunk = chunk_size(config, index);
  if (!rotates(config, index)) {
    block.frequencies.clear();
    if (config.flag("attn_temperature_tuning", true)) {
      block.temperature = {config.integer("floor_scale", 1, kMaxPositions, kDefaultSpan),
                           static_cast<float>(config.find<double>("attn_scale").value_or(0.1))};
    }
    return block;
  }
  layer.unpair_rows(block.query, block.head_size, block.head_size);
  layer.unpair_rows(block.key, block.head_size, block.head_size);
  // This norm follows the rotation. It has no weights and a rotation keeps a vector's length, so it may as well lead.
  if (config.flag("use_qk_norm", true)) {
    block.query_norm = block.key_norm = layer.weightless_norm("self_attn.qk_norm", block.head_size);
  }
  return block;
}

Experts experts(const Config& config, const WeightSource& layer) {
  const int count = config.integer("num_local_experts", 1, kMaxExperts);
  const int width = config.integer("intermediate_size", 1, kMaxWidth);
  const WeightSource mixture = layer / "feed_forward";
  return {
      .norm = layer.norm("post_attention_layernorm"),
      .router = mixture.exact("router", count, layer.trunk().hidden_size),
      .scoring = Experts::Scoring::kSigmoid,
      .selection_bias = std::nullopt,
      .active = config.integer("num_experts_per_tok", 1, count, 1),
      .renormalize = false,
      .routed = (mixture / "experts").experts(count, width, {.has_transposed_stacks = true}),
      .shared = (mixture / "shared_expert").mlp(width),
      .shared_gate = std::nullopt,
      .scales_input = true,
  };
}

bool has_experts(const Config& config, int layer) {
  if (const auto list = config.find<std::vector<int>>("moe_layers")) return std::ranges::contains(*list, layer);
  return (layer + 1) % config.integer("interleave_moe_layer_step", 1, kMaxLayers, 1) == 0;
}

}  // namespace

std::vector<Block> llama4_blocks(const Config& config, const WeightSource& layers) {
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.emplace_back(attention(config, layer, index));
    blocks.push_back(has_experts(config, index) ? Block(experts(config, layer))
                                                : feed_forward(config, layer, "feed_forward", "intermediate_size_mlp"));
  }
  return blocks;
}

}  // namespace headrace
