// Kimi Linear (arXiv:2510.26692). Three layers in four mix tokens with Kimi Delta Attention, and the fourth with latent
// attention that has no positions. The first layer's feed-forward network is dense; the others are mixtures of experts.
#include <algorithm>
#include <cmath>
#include <string>

#include "models/common.h"
#include "models/families.h"

namespace headrace {
namespace {

// The reference code uses this for the latent's norm, whatever rms_norm_eps says.
constexpr NormStyle kLatentNorm{.epsilon = 1e-6F};

constexpr Range kDummySelectionBias{.center = 0, .spread = 1e-3F};

void refuse_variants(const Config& config) {
  const Config linear = config.section("linear_attn_config");
  linear.expect("head_dim", DeltaRule::kHeadSize);
  linear.expect("short_conv_kernel_size", DeltaRule::kFilterTaps);
  linear.expect("use_full_rank_gate", false);
  linear.expect_absent("gate_lower_bound");
  config.expect("linear_head_dim", DeltaRule::kHeadSize);
  config.expect("linear_conv_kernel_dim", DeltaRule::kFilterTaps);

  config.expect("kv_lora_rank", LatentAttention::kLatentSize);
  config.expect("qk_rope_head_dim", LatentAttention::kSharedKeySize);
  config.expect("qk_nope_head_dim", LatentAttention::kHeadSize);
  config.expect("v_head_dim", LatentAttention::kHeadSize);
  config.expect("num_key_value_heads", config.get<int>("num_attention_heads"));
  config.expect("mla_use_nope", true);
  config.expect("mla_use_output_gate", false);
  config.expect_absent("q_lora_rank");
  config.expect_absent("rope_scaling");
  config.expect_absent("sliding_window");

  config.expect("moe_router_activation_func", "sigmoid");
  config.expect("moe_layer_freq", 1);
  config.expect("num_expert_group", 1);
  config.expect("topk_group", 1);
  config.expect("latent_moe_use_norm", false);
  config.expect_absent("routed_expert_hidden_size");
  // transformers also accepts these keys, which are DeepSeek's.
  config.expect("n_group", 1);
  config.expect("norm_topk_prob", config.find<bool>("moe_renormalize").value_or(true));

  config.expect("num_nextn_predict_layers", 0);
  config.expect_absent("attn_res_block_size");
}

// transformers saves layer_types and mlp_layer_types, and prefers them to the published keys.
bool has_delta_rule(const Config& config, int layer) {
  if (config.has("layer_types"))
    return is_first_kind(config, "layer_types", layer, "linear_attention", "full_attention");
  const Config linear = config.section("linear_attn_config");
  const auto lists = [&](std::string_view key) {  // These lists count from 1.
    return std::ranges::count(linear.get<std::vector<int>>(key), layer + 1) > 0;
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

DeltaRule delta_rule(const Config& config, const WeightSource& layer) {
  constexpr int kSize = DeltaRule::kHeadSize;
  const int heads =
      config.section("linear_attn_config").integer("num_heads", 1, kMaxHeads, config.find<int>("linear_num_heads"));
  const int width = heads * kSize;
  const WeightSource mixer = layer / "self_attn";
  const auto low_rank = [&](std::string_view down, std::string_view up) {
    return DeltaRule::LowRank{mixer.input(down, kSize, Split::kReplicated),
                              mixer.exact(up, width, kSize, Split::kRows)};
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
      .decay = DeltaRule::ChannelDecay{low_rank("f_a_proj", "f_b_proj"), std::nullopt},
      .decay_bias = mixer.vector("dt_bias", {width}, Split::kColumns, kDummyDecayBias),
      .decay_log_rate = mixer.vector("A_log", {1, 1, heads, 1}, Split::kColumns, kDummyDecayLogRate),
      .beta = mixer.input("b_proj", heads),
      .gate = low_rank("g_a_proj", "g_b_proj"),
      .gate_activation = DeltaRule::GateActivation::kSigmoid,
      .head_norm = mixer.norm("o_norm", kSize),
      .output = mixer.output("o_proj", width),
  };
}

LatentAttention latent_attention(const Config& config, const WeightSource& layer) {
  constexpr int kSize = LatentAttention::kHeadSize;
  constexpr int kQuerySize = kSize + LatentAttention::kSharedKeySize;
  const int heads = config.integer("num_attention_heads", 1, kMaxHeads);
  const WeightSource mixer = layer / "self_attn";
  return {
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .scale = static_cast<float>(1 / std::sqrt(kQuerySize)),
      .query = mixer.input("q_proj", heads * kQuerySize),
      .compress = mixer.input("kv_a_proj_with_mqa", LatentAttention::cached_values(), Split::kReplicated),
      .latent_norm = mixer.norm("kv_a_layernorm", LatentAttention::kLatentSize, kLatentNorm),
      .expand = mixer.exact("kv_b_proj", heads * 2 * kSize, LatentAttention::kLatentSize, Split::kRows),
      .output = mixer.output("o_proj", heads * kSize),
  };
}

// The published files say "mlp", but transformers saves the dense network under the experts' name.
FeedForward dense_network(const Config& config, const WeightSource& layer) {
  return feed_forward(config, layer, layer.stores("block_sparse_moe.gate_proj.weight") ? "block_sparse_moe" : "mlp");
}

Experts experts(const Config& config, const WeightSource& layer) {
  const int count = config.integer("num_experts", 1, kMaxExperts);
  const int width = config.integer("moe_intermediate_size", 1, kMaxWidth);
  const WeightSource mixture = layer / "block_sparse_moe";

  std::vector<GatedMlp> routed;
  for (int index = 0; index < count; ++index) {
    const WeightSource expert = mixture / "experts" / index;
    routed.push_back(
        {.gate = expert.input("w1", width), .up = expert.input("w3", width), .down = expert.output("w2", width)});
  }
  const bool has_shared = config.integer("num_shared_experts", 0, 1) == 1;
  return {
      .norm = layer.norm("post_attention_layernorm"),
      .router = mixture.exact("gate", count, layer.trunk().hidden_size, Split::kReplicated),
      .scoring = Experts::Scoring::kSigmoid,
      .selection_bias =
          mixture.vector("gate.e_score_correction_bias", {count}, Split::kReplicated, kDummySelectionBias),
      .active = config.integer("num_experts_per_token", 1, count),
      .scale = static_cast<float>(config.positive("routed_scaling_factor")),
      .renormalize = config.find<bool>("moe_renormalize").value_or(true),
      .routed = std::move(routed),
      .shared = has_shared ? std::optional((mixture / "shared_experts").mlp(width)) : std::nullopt,
      .shared_gate = std::nullopt,
  };
}

}  // namespace

std::vector<Block> kimi_linear_blocks(const Config& config, const WeightSource& layers) {
  refuse_variants(config);
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.push_back(has_delta_rule(config, index) ? Block(delta_rule(config, layer))
                                                   : latent_attention(config, layer));
    blocks.push_back(is_dense(config, index) ? Block(dense_network(config, layer)) : experts(config, layer));
  }
  return blocks;
}

}  // namespace headrace
