// Llama (arXiv:2407.21783): in every layer, grouped-query attention with rotary positions and then a gated feed-forward
// network. Qwen3 (arXiv:2505.09388) is the same, with a norm on each head's query and key.
#include <string>

#include "models/common.h"
#include "models/families.h"

namespace headrace {
namespace {

std::vector<Block> dense_blocks(const Config& config, const WeightSource& layers, const AttentionVariant& variant) {
  for (const std::string& type :
       config.find<std::vector<std::string>>("layer_types").value_or(std::vector<std::string>())) {
    if (type != "full_attention") config.refuse("layer_types", R"(but Headrace supports only "full_attention" in it)");
  }
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.emplace_back(grouped_attention(config, layer, variant));
    blocks.emplace_back(feed_forward(config, layer));
  }
  return blocks;
}

}  // namespace

std::vector<Block> llama_blocks(const Config& config, const WeightSource& layers) {
  config.expect_absent("sliding_window");
  const int head_size = layers.trunk().hidden_size / config.integer("num_attention_heads", 1, kMaxHeads);
  return dense_blocks(config, layers, {.default_head_size = head_size, .head_norms = false});
}

std::vector<Block> qwen3_blocks(const Config& config, const WeightSource& layers) {
  config.expect("use_sliding_window", false);  // Without it, sliding_window has no effect.
  return dense_blocks(config, layers, {.default_head_size = 128, .head_norms = true});
}

}  // namespace headrace
