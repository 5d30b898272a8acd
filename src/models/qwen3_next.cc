// Qwen3-Next, and the text model of Qwen3.5 and 3.6. Three layers in four mix tokens with Gated DeltaNet
// (arXiv:2412.06464), and the fourth with gated attention that rotates a quarter of each head. The feed-forward
// networks are dense, or mixtures of experts behind a softmax router. The families differ in how they store their
// matrices.
#include <algorithm>
#include <string>

#include "models/common.h"
#include "models/families.h"

namespace headrace {
namespace {

constexpr int kSize = DeltaRule::kHeadSize;
constexpr AttentionVariant kAttention{
    .default_head_size = 256, .head_norms = true, .output_gate = true, .rotated_share = 0.25};

struct Projections {
  Weight query, key, value, gate, beta, decay;
};

using ReadProjections = Projections (*)(const WeightSource& mixer, int key_heads, int heads);

// Qwen3-Next: two matrices, whose rows are grouped by key head.
Projections grouped_projections(const WeightSource& mixer, int key_heads, int heads) {
  const int ratio = heads / key_heads;
  const auto qkvz = mixer.split_rows(mixer.input("in_proj_qkvz", 2 * (key_heads + heads) * kSize),
                                     {kSize, kSize, ratio * kSize, ratio * kSize});
  const auto ba = mixer.split_rows(mixer.left_unquantized().input("in_proj_ba", 2 * heads), {ratio, ratio});
  return {qkvz[0], qkvz[1], qkvz[2], qkvz[3], ba[0], ba[1]};
}

// Qwen3.5: four matrices.
Projections plain_projections(const WeightSource& mixer, int key_heads, int heads) {
  const auto qkv = mixer.split_rows(mixer.input("in_proj_qkv", (2 * key_heads + heads) * kSize),
                                    {key_heads * kSize, key_heads * kSize, heads * kSize});
  return {qkv[0],
          qkv[1],
          qkv[2],
          mixer.input("in_proj_z", heads * kSize),
          mixer.left_unquantized().input("in_proj_b", heads),
          mixer.left_unquantized().input("in_proj_a", heads)};
}

DeltaRule gated_delta_net(const Config& config, const WeightSource& layer, ReadProjections read_projections) {
  const int heads = config.integer("linear_num_value_heads", 1, kMaxHeads);
  const int key_heads = config.integer("linear_num_key_heads", 1, heads);
  if (heads % key_heads != 0) config.refuse("linear_num_key_heads", "but must divide linear_num_value_heads");

  const WeightSource mixer = layer / "linear_attn";
  const Projections in = read_projections(mixer, key_heads, heads);
  const auto filters = mixer.split_rows(mixer.filter("conv1d", (2 * key_heads + heads) * kSize, DeltaRule::kFilterTaps),
                                        {in.query.rows, in.key.rows, in.value.rows});
  return {
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .key_heads = key_heads,
      .query = in.query,
      .key = in.key,
      .value = in.value,
      .query_filter = filters[0],
      .key_filter = filters[1],
      .value_filter = filters[2],
      .decay = DeltaRule::HeadDecay{in.decay},
      .decay_bias = mixer.vector("dt_bias", {heads}, kDummyDecayBias),
      .decay_log_rate = mixer.vector("A_log", {heads}, kDummyDecayLogRate),
      .beta = in.beta,
      .gate = in.gate,
      .gate_activation = DeltaRule::GateActivation::kSilu,
      .head_norm = mixer.norm("norm", kSize, {.epsilon = layer.trunk().norm.epsilon, .offset = 0}),
      .output = mixer.output("out_proj", heads * kSize),
  };
}

Experts experts(const Config& config, const WeightSource& layer) {
  const int count = config.integer("num_experts", 1, kMaxExperts);
  const int width = config.integer("moe_intermediate_size", 1, kMaxWidth);
  const int hidden = layer.trunk().hidden_size;
  const WeightSource mixture = layer / "mlp";
  return {
      .norm = layer.norm("post_attention_layernorm"),
      .router = mixture.exact("gate", count, hidden),
      .scoring = Experts::Scoring::kSoftmax,
      .selection_bias = std::nullopt,
      .active = config.integer("num_experts_per_tok", 1, count),
      .renormalize = config.find<bool>("norm_topk_prob").value_or(true),
      .routed = (mixture / "experts").experts(count, width),
      .shared = (mixture / "shared_expert").mlp(config.integer("shared_expert_intermediate_size", 1, kMaxWidth, width)),
      .shared_gate = mixture.exact("shared_expert_gate", 1, hidden),
  };
}

bool has_delta_rule(const Config& config, int layer) {
  if (config.has("layer_types"))
    return is_first_kind(config, "layer_types", layer, "linear_attention", "full_attention");
  return (layer + 1) % config.integer("full_attention_interval", 1, kMaxLayers, 4) != 0;
}

bool has_experts(const Config& config, int layer) {
  const auto dense_layers = config.find<std::vector<int>>("mlp_only_layers").value_or(std::vector<int>());
  return config.integer("num_experts", 0, kMaxExperts, 0) > 0 && !std::ranges::contains(dense_layers, layer) &&
         (layer + 1) % config.integer("decoder_sparse_step", 1, kMaxLayers, 1) == 0;
}

std::vector<Block> hybrid_blocks(const Config& config, const WeightSource& layers, ReadProjections projections) {
  config.expect("linear_key_head_dim", kSize);
  config.expect("linear_value_head_dim", kSize);
  config.expect("linear_conv_kernel_dim", DeltaRule::kFilterTaps);
  config.expect("attn_output_gate", true);
  config.expect("use_sliding_window", false);
  if (config.find<std::string>("output_gate_type") != "silu") config.expect("output_gate_type", "swish");

  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.push_back(has_delta_rule(config, index) ? Block(gated_delta_net(config, layer, projections))
                                                   : grouped_attention(config, layer, kAttention));
    blocks.push_back(has_experts(config, index) ? Block(experts(config, layer)) : feed_forward(config, layer));
  }
  return blocks;
}

}  // namespace

std::vector<Block> qwen3_next_blocks(const Config& config, const WeightSource& layers) {
  return hybrid_blocks(config, layers, grouped_projections);
}

std::vector<Block> qwen3_5_blocks(const Config& config, const WeightSource& layers) {
  config.expect("norm_topk_prob", true);
  return hybrid_blocks(config, layers, plain_projections);
}

std::vector<WeightSource> qwen_mtp_places(const Config& /*config*/, const WeightSource& root) { return {root / "mtp"}; }

MtpHead qwen_mtp_head(const Config& config, const WeightSource& place) {
  config.expect("mtp_num_hidden_layers", 1);
  config.expect("mtp_use_dedicated_embeddings", false);
  const WeightSource layer = place / "layers.0";
  return {.body = {.embedding_norm = place.norm("pre_fc_norm_embedding"),
                   .feature_norm = place.norm("pre_fc_norm_hidden"),
                   .join = place.fusion("fc", 2),
                   .attention = grouped_attention(config, layer, kAttention),
                   .mlp = has_experts(config, 0) ? decltype(ChainDrafter::mlp)(experts(config, layer))
                                                 : feed_forward(config, layer),
                   .feeds_back_normed = true},
          .norm = place.norm("norm")};
}

}  // namespace headrace
