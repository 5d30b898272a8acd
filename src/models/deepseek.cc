// DeepSeek-V3 (arXiv:2412.19437) and Kimi K2 (arXiv:2507.20534), with the text model of K2.5 and K2.6. Every layer has
// latent attention with rotary positions. The first feed-forward networks are dense; the others are mixtures of
// experts.
#include "models/deepseek.h"

#include <algorithm>
#include <cmath>

#include "models/common.h"
#include "models/families.h"
#include "models/rope.h"

namespace headrace {
namespace {

constexpr int kSize = LatentAttention::kHeadSize;
constexpr int kQuerySize = kSize + LatentAttention::kSharedKeySize;

// The reference code uses this for both latents' norms, whatever rms_norm_eps says.
constexpr NormStyle kLatentNorm{.epsilon = 1e-6F};

constexpr Range kDummySelectionBias{.center = 0, .spread = 1e-3F};

constexpr MixtureKeys kKeys{"num_experts_per_tok", "n_shared_experts", "norm_topk_prob", "n_group"};

Experts experts(const Config& config, const WeightSource& layer) {
  const int count = config.integer("n_routed_experts", 1, kMaxExperts);
  const int width = config.integer("moe_intermediate_size", 1, kMaxWidth);
  const WeightSource mixture = layer / "mlp";
  return sigmoid_experts(config, kKeys, layer, mixture, (mixture / "experts").experts(count, width));
}

}  // namespace

LatentAttention latent_attention(const Config& config, const WeightSource& layer) {
  const int heads = config.integer("num_attention_heads", 1, kMaxHeads);
  config.expect("num_key_value_heads", heads);
  config.expect("kv_lora_rank", LatentAttention::kLatentSize);
  config.expect("qk_rope_head_dim", LatentAttention::kSharedKeySize);
  config.expect("qk_nope_head_dim", kSize);
  config.expect("v_head_dim", kSize);

  const WeightSource mixer = layer / "self_attn";
  const int rank = config.has("q_lora_rank") ? config.integer("q_lora_rank", 1, kMaxWidth) : 0;
  LatentAttention block{
      .norm = layer.norm("input_layernorm"),
      .heads = heads,
      .scale = static_cast<float>(1 / std::sqrt(kQuerySize)),
      .query = rank == 0 ? mixer.input("q_proj", heads * kQuerySize)
                         : mixer.over(rank).input("q_b_proj", heads * kQuerySize),
      .compress = mixer.input("kv_a_proj_with_mqa", LatentAttention::cached_values()),
      .latent_norm = mixer.norm("kv_a_layernorm", LatentAttention::kLatentSize, kLatentNorm),
      .expand = mixer.exact("kv_b_proj", heads * 2 * kSize, LatentAttention::kLatentSize),
      .output = mixer.output("o_proj", heads * kSize),
  };
  if (rank > 0) {
    block.query_latent = {mixer.input("q_a_proj", rank), mixer.norm("q_a_layernorm", rank, kLatentNorm)};
  }
  return block;
}

LatentAttention rotary_latent_attention(const Config& config, const WeightSource& layer) {
  LatentAttention block = latent_attention(config, layer);
  const Rotation rope = latent_yarn(config, LatentAttention::kSharedKeySize);
  block.frequencies = rope.frequencies;
  block.scale = static_cast<float>(rope.score_gain / std::sqrt(kQuerySize));
  if (config.find<bool>("rope_interleave").value_or(true)) {
    layer.unpair_rows(block.query, kQuerySize, LatentAttention::kSharedKeySize);
    layer.unpair_rows(block.compress, block.compress.rows, LatentAttention::kSharedKeySize);
  }
  layer.spare("self_attn.rotary_emb.inv_freq");
  return block;
}

Experts sigmoid_experts(const Config& config, const MixtureKeys& keys, const WeightSource& layer,
                        const WeightSource& mixture, std::vector<GatedMlp> routed) {
  config.expect("moe_layer_freq", 1);
  const auto count = static_cast<int>(routed.size());
  const int groups = config.integer(keys.groups, 1, std::max(count / 2, 1), 1);
  if (count % groups != 0) config.refuse(keys.groups, "but must divide the number of experts");
  const int active_groups = config.integer("topk_group", 1, groups, groups == 1 ? std::optional(1) : std::nullopt);
  // Several shared experts are stored as one wider network.
  const int width = routed.front().gate.rows;
  const int shared_width = width * config.integer(keys.shared, 0, kMaxWidth / width);
  return {
      .norm = layer.norm("post_attention_layernorm"),
      .router = mixture.exact("gate", count, layer.trunk().hidden_size),
      .scoring = Experts::Scoring::kSigmoid,
      .selection_bias = mixture.vector("gate.e_score_correction_bias", {count}, kDummySelectionBias),
      .active = config.integer(keys.active, 1, count / groups * active_groups),
      .scale = static_cast<float>(config.positive("routed_scaling_factor")),
      .renormalize = config.find<bool>(keys.renormalize).value_or(true),
      .routed = std::move(routed),
      .shared = shared_width > 0 ? std::optional((mixture / "shared_experts").mlp(shared_width)) : std::nullopt,
      .shared_gate = std::nullopt,
      .groups = groups,
      .active_groups = active_groups,
  };
}

std::vector<Block> deepseek_blocks(const Config& config, const WeightSource& layers) {
  config.expect_absent("sliding_window");
  config.expect("scoring_func", "sigmoid");
  config.expect("topk_method", "noaux_tc");
  const int dense_layers = config.integer("first_k_dense_replace", 0, kMaxLayers);
  std::vector<Block> blocks;
  for (int index = 0; index < layers.trunk().layers; ++index) {
    const WeightSource layer = layers / index;
    blocks.emplace_back(rotary_latent_attention(config, layer));
    blocks.push_back(index < dense_layers ? Block(feed_forward(config, layer)) : experts(config, layer));
  }
  return blocks;
}

// They follow the other layers.
std::vector<WeightSource> deepseek_mtp_places(const Config& config, const WeightSource& root) {
  const int count = config.integer("num_nextn_predict_layers", 0, kMaxLayers, 0);
  std::vector<WeightSource> places;
  places.reserve(count);
  for (int index = 0; index < count; ++index) places.push_back(root / "model.layers" / (root.trunk().layers + index));
  return places;
}

MtpHead deepseek_mtp_head(const Config& config, const WeightSource& place) {
  place.spare("embed_tokens.weight");  // These two are copies of the model's.
  place.spare("shared_head.head.weight");
  return {.body = {.embedding_norm = place.norm("enorm"),
                   .feature_norm = place.norm("hnorm"),
                   .join = place.fusion("eh_proj", 2),
                   .attention = rotary_latent_attention(config, place),
                   .mlp = experts(config, place),
                   .feeds_back_normed = true},
          .norm = place.norm("shared_head.norm")};
}

}  // namespace headrace
