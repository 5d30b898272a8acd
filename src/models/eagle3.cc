// EAGLE-3 (arXiv:2503.01840) and 3.1: one layer, whose attention reads a token's embedding beside a feature made from
// a few of the target's layers.
#include <utility>

#include "models/common.h"
#include "models/drafters.h"

namespace headrace {
namespace {

void refuse_variants(const DrafterConfig& config) {
  config.layers.expect("num_hidden_layers", 1);
  if (config.layers.has("layer_types") &&
      is_first_kind(config.layers, "layer_types", 0, "sliding_attention", "full_attention")) {
    config.layers.refuse("layer_types", R"(but Headrace supports only "full_attention" for EAGLE-3)");
  }
  if (!config.layers.has("layer_types")) config.layers.expect("use_sliding_window", false);
  config.nested.expect("use_input_layernorm_in_first_layer", true);
  config.nested.expect("use_last_layernorm", true);
  config.nested.expect("use_mtp_layernorm", false);
}

// DeepSpec numbers the outputs of layers, as it does for DSpark. The others' key has two meanings. At the top it
// numbers inputs. In eagle_config training numbers outputs, from layer 1, and some exports add one to that: like
// SGLang, this tells them apart by the lowest number.
TappedLayers tapped_layers(const DrafterConfig& config, int layers) {
  if (constexpr std::string_view kOutputs = "target_layer_ids"; config.top.has(kOutputs)) {
    return {.key = kOutputs, .numbers = config.top.get<std::vector<int>>(kOutputs), .names_outputs = true};
  }
  constexpr std::string_view kKey = "eagle_aux_hidden_state_layer_ids";
  auto numbers = config.holder(kKey).find<std::vector<int>>(kKey).value_or(std::vector{2, layers / 2, layers - 3});
  const bool names_outputs = config.nested.has(kKey) && !numbers.empty() && numbers.front() <= 1;
  return {.key = kKey, .numbers = std::move(numbers), .names_outputs = names_outputs};
}

}  // namespace

DrafterCore eagle3_core(const DrafterConfig& config, const WeightSource& root, const Model& target) {
  refuse_variants(config);
  Features features = config.flag("use_aux_hidden_state", true)
                          ? tapped_features(config, root, target, tapped_layers(config, count_layers(target)), "fc")
                          : final_features(target);
  const WeightSource layer = root / (root.stores("midlayer.hidden_norm.weight") ? "midlayer" : "layers.0");
  AttentionBlock attention =
      drafter_attention(config, layer.reading(2 * target.hidden_size), layer.stores("self_attn.q_norm.weight"));
  // input_layernorm has only the embedding to norm.
  RmsNorm embedding_norm = std::visit([](auto& block) { return std::exchange(block.norm, {}); }, attention);
  return {.features = std::move(features),
          .body = ChainDrafter{.embedding_norm = std::move(embedding_norm),
                               .feature_norm = layer.norm("hidden_norm"),
                               .join = std::nullopt,
                               .starts_from_normed_feature = config.flag("norm_before_residual"),
                               .attention = std::move(attention),
                               .mlp = feed_forward(config.layers, layer),
                               .feeds_back_normed = config.flag("norm_output")},
          .norm = root.norm("norm")};
}

}  // namespace headrace
