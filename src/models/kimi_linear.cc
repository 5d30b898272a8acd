// Kimi Linear (arXiv:2510.26692). Three layers in four mix tokens with Kimi Delta Attention, and the fourth with latent
// attention that has no positions. The first layer's feed-forward network is dense; the others are mixtures of experts.
//
// Kimi K3's text model has the same type. Its settings bound the decay, gate both mixers with full matrices, run the
// experts in a latent space and turn on attention residuals.
#include <algorithm>
#include <cmath>
#include <string>

#include "models/common.h"
#include "models/deepseek.h"
#include "models/families.h"

namespace headrace {
namespace {

constexpr int kSize = DeltaRule::kHeadSize;
constexpr MixtureKeys kKeys{"num_experts_per_token", "num_shared_experts", "moe_renormalize", "num_expert_group"};
constexpr ExpertLayout kExpertLayout{.gate = "w1", .up = "w3", .down = "w2"};

void refuse_variants(const Config& config) {
  const Config linear = config.section("linear_attn_config");
  linear.expect("head_dim", kSize);
  linear.expect("short_conv_kernel_size", DeltaRule::kFilterTaps);
  config.expect("linear_head_dim", kSize);
  config.expect("linear_conv_kernel_dim", DeltaRule::kFilterTaps);
  config.expect("mla_use_nope", true);
  config.expect_absent("rope_scaling");
  config.expect_absent("sliding_window");
  config.expect("moe_router_activation_func", "sigmoid");
  config.expect("num_nextn_predict_layers", 0);
  // transformers also accepts these keys, which are DeepSeek's.
  config.expect("n_group", config.find<int>(kKeys.groups).value_or(1));
  config.expect("norm_topk_prob", config.find<bool>(kKeys.renormalize).value_or(true));
  if (config.find<int>(kKeys.groups) > 1) config.expect("use_grouped_topk", true);
}

// transformers saves layer_types and mlp_layer_types, and prefers them to the published keys.
bool has_delta_rule(const Config& config, int layer) {
  if (config.has("layer_types"))
    return is_first_kind(config, "layer_types", layer, "linear_attention", "full_attention");
  const Config linear = config.section("linear_attn_config");
  const auto lists = [&](std::string_view key) {  // These lists count from 1.
    return std::ranges::contains(linear.get<std::vector<int>>(key), layer + 1);
  };
  if (lists("kda_layers") == lists("full_attn_layers")) {
    linear.refuse("kda_layers", fmt::format("but exactly one of it and full_attn_layers must hold {}", layer + 1));
  }
  return lists("kda_layers");
}

bool is_dense(const Config& config, int layer) {
  if (config.has("mlp_layer_types")) return is_first_kind(config, "mlp_layer_types", layer, "dense", "sparse");
  return layer < config.integer("first_k_dense_replace", 0, kMaxLayers, 1);
}

std::optional<float> decay_lower_bound(const Config& linear) {
  constexpr double kLowest = -1000;
  const std::optional<double> bound = linear.find<double>("gate_lower_bound");
  if (bound && (*bound < kLowest || static_cast<float>(*bound) >= 0)) {
    linear.refuse("gate_lower_bound", fmt::format("but must be negative and at least {}", kLowest));
  }
  return bound;
}

// K3 stores a flat list, which it pads to a head's size.
Weight decay_log_rate(const WeightSource& mixer, int heads) {
  Shape shape = {1, 1, heads, 1};
  if (const Shape* stored = mixer.stored_shape("A_log"); stored != nullptr && stored->size() == 1) {
    shape = {stored->front() == heads ? heads : round_up(heads, kSize)};
  }
  Weight rate = mixer.vector("A_log", shape, kDummyDecayLogRate);
  rate.cols = heads;
  return rate;
}

DeltaRule delta_rule(const Config& config, const WeightSource& layer) {
  const Config linear = config.section("linear_attn_config");
  const int heads = linear.integer("num_heads", 1, kMaxHeads, config.find<int>("linear_num_heads"));
  const int width = heads * kSize;
  const WeightSource mixer = layer / "self_attn";
  const auto low_rank = [&](std::string_view down, std::string_view up) {
    return DeltaRule::LowRank{mixer.input(down, kSize), mixer.exact(up, width, kSize)};
  };
  return {
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .key_heads = heads,
      .query = mixer.input("q_proj", width),
      .key = mixer.input("k_proj", width),
      .value = mixer.input("v_proj", width),
      .query_filter = mixer.filter("q_conv1d", width, DeltaRule::kFilterTaps),
      .key_filter = mixer.filter("k_conv1d", width, DeltaRule::kFilterTaps),
      .value_filter = mixer.filter("v_conv1d", width, DeltaRule::kFilterTaps),
      .decay = DeltaRule::ChannelDecay{low_rank("f_a_proj", "f_b_proj"), decay_lower_bound(linear)},
      .decay_bias = mixer.vector("dt_bias", {width}, kDummyDecayBias),
      .decay_log_rate = decay_log_rate(mixer, heads),
      .beta = mixer.input("b_proj", heads),
      .gate = linear.flag("use_full_rank_gate", false) ? decltype(DeltaRule::gate)(mixer.input("g_proj", width))
                                                       : low_rank("g_a_proj", "g_b_proj"),
      .gate_activation = DeltaRule::GateActivation::kSigmoid,
      .head_norm = mixer.norm("o_norm", kSize),
      .output = mixer.output("o_proj", width),
  };
}

LatentAttention attention(const Config& config, const WeightSource& layer) {
  LatentAttention block = latent_attention(config, layer);
  if (config.flag("mla_use_output_gate", false)) block.gate = layer.input("self_attn.g_proj", block.output.cols);
  return block;
}

// The published files say "mlp", but transformers saves the dense network under the experts' name.
FeedForward dense_network(const Config& config, const WeightSource& layer) {
  return feed_forward(config, layer, layer.stores("block_sparse_moe.gate_proj.weight") ? "block_sparse_moe" : "mlp");
}

Experts experts(const Config& config, const WeightSource& layer) {
  const int count = config.integer("num_experts", 1, kMaxExperts);
  const int width = config.integer("moe_intermediate_size", 1, kMaxWidth);
  const WeightSource mixture = layer / "block_sparse_moe";
  const bool has_latent = config.has("routed_expert_hidden_size");
  const int rank = config.integer("routed_expert_hidden_size", 1, kMaxWidth, layer.trunk().hidden_size);
  if (config.flag("latent_moe_use_norm", false) != has_latent) {
    config.refuse("latent_moe_use_norm", "but must be true exactly if routed_expert_hidden_size is set");
  }
  Experts block = sigmoid_experts(config, kKeys, layer, mixture,
                                  (mixture / "experts").over(rank).experts(count, width, kExpertLayout));
  if (has_latent) {
    block.latent = {mixture.input("routed_expert_down_proj", rank), mixture.norm("routed_expert_norm", rank),
                    mixture.output("routed_expert_up_proj", rank)};
  }
  return block;
}

ResidualMix mix(const WeightSource& source, std::string_view site, bool saves) {
  const int hidden = source.trunk().hidden_size;
  return {
      source.norm(fmt::format("{}_res_norm", site)),
      source.vector(fmt::format("{}_res_proj.weight", site), {1, hidden}, Range::with_deviation(1 / std::sqrt(hidden))),
      saves};
}

}  // namespace

std::vector<Block> kimi_linear_blocks(const Config& config, const WeightSource& layers) {
  refuse_variants(config);
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.push_back(has_delta_rule(config, index) ? Block(delta_rule(config, layer)) : attention(config, layer));
    blocks.push_back(is_dense(config, index) ? Block(dense_network(config, layer)) : experts(config, layer));
  }
  return blocks;
}

std::vector<ResidualMix> kimi_linear_mixes(const Config& config, const WeightSource& body) {
  if (!config.has("attn_res_block_size")) return {};
  const int period = config.integer("attn_res_block_size", 1, kMaxLayers);
  std::vector<ResidualMix> mixes;
  for (int index = 0; index < body.trunk().layers; ++index) {
    const WeightSource layer = body / "layers" / index;
    mixes.push_back(mix(layer, "self_attention", index % period == 0));
    mixes.push_back(mix(layer, "mlp", false));
  }
  mixes.push_back(mix(body, "output_attn", false));
  return mixes;
}

}  // namespace headrace
