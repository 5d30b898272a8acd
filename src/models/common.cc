#include "models/common.h"

#include <cmath>
#include <string>

#include "models/families.h"

namespace headrace {
namespace {

std::optional<Situ> read_situ(const Config& config) {
  if (config.choice("hidden_act", {"silu", "situ"}, "silu") == "silu") return std::nullopt;
  return Situ{static_cast<float>(config.positive("activation_situ_beta")),
              static_cast<float>(config.positive("activation_situ_linear_beta"))};
}

}  // namespace

Trunk read_trunk(const Config& outer, const Config& config) {
  config.expect("attention_bias", false);
  config.expect("mlp_bias", false);
  const std::optional<Quantization> outer_scheme = read_quantization(outer);
  const std::optional<Quantization> inner_scheme = read_quantization(config);
  return {
      .hidden_size = config.integer("hidden_size", 1, kMaxWidth),
      .layers = config.integer("num_hidden_layers", 1, kMaxLayers),
      .norm = {.epsilon = static_cast<float>(config.positive("rms_norm_eps"))},
      .situ = read_situ(config),
      .quantization = inner_scheme ? inner_scheme : outer_scheme,
  };
}

bool is_first_kind(const Config& config, std::string_view key, int layer, std::string_view first,
                   std::string_view second) {
  const auto kinds = config.get<std::vector<std::string>>(key);
  if (layer >= std::ssize(kinds) || (kinds[layer] != first && kinds[layer] != second)) {
    config.refuse(key, fmt::format("but must give {:?} or {:?} for layer {}", first, second, layer));
  }
  return kinds[layer] == first;
}

GroupedAttention grouped_attention(const Config& config, const WeightSource& layer, const AttentionVariant& variant) {
  const int heads = config.integer("num_attention_heads", 1, kMaxHeads);
  const int kv_heads = config.integer("num_key_value_heads", 1, heads, heads);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "but must divide num_attention_heads");
  const int size = config.integer("head_dim", 2, kMaxHeadSize, variant.default_head_size);
  if (size % 2 != 0) config.refuse("head_dim", "but a head's size must be even");

  const Rotation rotation =
      variant.takes_yarn && has_yarn(config)
          ? whole_head_yarn(config, size)
          : Rotation{rope_frequencies(config, size, variant.rotated_share, variant.default_theta)};

  const WeightSource mixer = layer / "self_attn";
  mixer.spare("rotary_emb.inv_freq");  // Older checkpoints store the frequencies.
  const std::vector<Weight> query_and_gate =
      variant.output_gate ? mixer.split_rows(mixer.input("q_proj", 2 * heads * size), {size, size})
                          : std::vector{mixer.input("q_proj", heads * size)};
  const auto head_norm = [&](std::string_view module) {
    return variant.head_norms ? std::optional(mixer.norm(module, size)) : std::nullopt;
  };
  return {
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .kv_heads = kv_heads,
      .head_size = size,
      .scale = static_cast<float>(rotation.score_gain / std::sqrt(size)),
      .query = query_and_gate[0],
      .key = mixer.input("k_proj", kv_heads * size),
      .value = mixer.input("v_proj", kv_heads * size),
      .gate = variant.output_gate ? std::optional(query_and_gate[1]) : std::nullopt,
      .query_norm = head_norm("q_norm"),
      .key_norm = head_norm("k_norm"),
      .frequencies = rotation.frequencies,
      .output = mixer.output("o_proj", heads * size),
  };
}

FeedForward feed_forward(const Config& config, const WeightSource& layer, std::string_view module,
                         std::string_view width_key) {
  return {.norm = layer.norm("post_attention_layernorm"),
          .mlp = (layer / module).mlp(config.integer(width_key, 1, kMaxWidth))};
}

}  // namespace headrace
