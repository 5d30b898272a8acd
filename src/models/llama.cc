// Llama (arXiv:2407.21783): in every layer, grouped-query attention with rotary positions and then a gated feed-forward
// network. Qwen3 (arXiv:2505.09388) is the same, with a norm on each head's query and key.
#include <cmath>
#include <string>

#include "models/families.h"
#include "models/rope.h"

namespace headrace {
namespace {

struct Variant {
  int default_head_size;
  bool head_norms;
};

GroupedAttention attention(const Config& config, const WeightSource& layer, Variant variant) {
  const int heads = config.integer("num_attention_heads", 1, kMaxHeads);
  const int kv_heads = config.integer("num_key_value_heads", 1, heads, heads);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "but must divide num_attention_heads");
  const int size = config.integer("head_dim", 2, kMaxHeadSize, variant.default_head_size);
  if (size % 2 != 0) config.refuse("head_dim", "but a head's size must be even");

  const WeightSource mixer = layer / "self_attn";
  mixer.spare("rotary_emb.inv_freq");  // Older checkpoints store the frequencies.
  const auto head_norm = [&](std::string_view module) {
    return variant.head_norms ? std::optional(mixer.norm(module, size)) : std::nullopt;
  };
  return {
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .kv_heads = kv_heads,
      .head_size = size,
      .scale = static_cast<float>(1 / std::sqrt(size)),
      .query = mixer.input("q_proj", heads * size),
      .key = mixer.input("k_proj", kv_heads * size),
      .value = mixer.input("v_proj", kv_heads * size),
      .query_norm = head_norm("q_norm"),
      .key_norm = head_norm("k_norm"),
      .frequencies = rope_frequencies(config, size),
      .output = mixer.output("o_proj", heads * size),
  };
}

std::vector<Block> dense_blocks(const Config& config, const WeightSource& layers, Variant variant) {
  for (const std::string& type :
       config.find<std::vector<std::string>>("layer_types").value_or(std::vector<std::string>())) {
    if (type != "full_attention") config.refuse("layer_types", R"(but Headrace supports only "full_attention" in it)");
  }
  const int width = config.integer("intermediate_size", 1, kMaxWidth);
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.emplace_back(attention(config, layer, variant));
    blocks.emplace_back(FeedForward{.norm = layer.norm("post_attention_layernorm"), .mlp = (layer / "mlp").mlp(width)});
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
