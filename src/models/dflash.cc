// DFlash (arXiv:2602.06036): a few Qwen3 layers draft a whole block at once, from keys and values that are made of the
// target's layers. DSpark (arXiv:2607.05147) adds a head that ties each draft to the one before, and one that rates it.
// TorchSpec has other names for three tensors, and its form for Kimi K3 has latent attention.
#include <algorithm>
#include <cmath>
#include <string>

#include "models/common.h"
#include "models/drafters.h"

namespace headrace {
namespace {

constexpr int kDflashBlockSize = 16;
constexpr int kDsparkBlockSize = 7;

struct ModuleNames {
  std::string_view fusion, context_norm, final_norm;
};

void refuse_variants(const DrafterConfig& config) {
  config.holder("projector_type").expect("projector_type", "dspark");
  for (const char* key : {"attention_sink_bias", "add_swa_attention_sink_bias"}) config.holder(key).expect(key, false);
  for (const char* key : {"input_embedding_scale", "attention_value_scale", "output_multiplier"}) {
    config.holder(key).expect(key, 1);
  }
  for (const char* key : {"final_logit_softcapping", "conv_kernel_size"}) config.holder(key).expect_absent(key);
}

// Evenly from the second layer to the third from the end, with ties rounded to even.
std::vector<int> spread_layers(int target_layers, int count) {
  if (count == 1) return {target_layers / 2};
  std::vector<int> numbers(count);
  for (int index = 0; index < count; ++index) {
    numbers[index] = static_cast<int>(std::nearbyint(1 + index * (target_layers - 4.0) / (count - 1)));
  }
  return numbers;
}

// Of Kimi K3's two streams, SGLang gives a drafter the mix, and vLLM gives it the running sum. The dialect tells which
// of them fed its training.
TappedLayers tapped_layers(const DrafterConfig& config, int target_layers, int own_layers) {
  constexpr std::string_view kInputs = "aux_hidden_state_layer_ids";
  constexpr std::string_view kOutputs = "target_layer_ids";
  if (config.top.has(kInputs)) return {.key = kInputs, .numbers = config.top.get<std::vector<int>>(kInputs)};
  return {.key = kOutputs,
          .numbers = config.holder(kOutputs).find<std::vector<int>>(kOutputs).value_or(
              spread_layers(target_layers, own_layers)),
          .names_outputs = true,
          .prefers_mixes = !config.has_latent_attention()};
}

bool is_marked_sliding(const DrafterConfig& config, int index) {
  return config.layers.has("layer_types") &&
         is_first_kind(config.layers, "layer_types", index, "sliding_attention", "full_attention");
}

// use_swa makes all layers slide, unless layer_types marks some.
int window_of(const DrafterConfig& config, int index, int layers) {
  bool marks_any = false;
  for (int other = 0; other < layers; ++other) marks_any |= is_marked_sliding(config, other);
  if (!(marks_any ? is_marked_sliding(config, index) : config.flag("use_swa"))) return 0;
  return config.has("swa_window_size") ? config.holder("swa_window_size").integer("swa_window_size", 1, kMaxPositions)
                                       : config.layers.integer("sliding_window", 1, kMaxPositions);
}

bool is_causal(const DrafterConfig& config, int index) {
  const bool by_type = is_marked_sliding(config, index) ? !config.flag("sliding_window_non_causal")
                                                        : config.flag("full_attention_causal");
  return config.flag("is_causal", config.flag("causal", by_type));
}

std::optional<BlockDrafter::Markov> markov_head(const DrafterConfig& config, const WeightSource& root,
                                                const Model& target) {
  const int rank = config.holder("markov_rank").integer("markov_rank", 0, kMaxWidth, 0);
  if (rank == 0) return std::nullopt;
  const std::string type =
      config.holder("markov_head_type").choice("markov_head_type", {"vanilla", "gated"}, "vanilla");
  const WeightSource place = root.stores("markov_w1.weight") ? root : root / "markov_head";
  BlockDrafter::Markov head{.embed = place.over(rank).embedding("markov_w1", target.vocabulary_size),
                            .project = place.exact("markov_w2", count_head_rows(config, target), rank),
                            .gate = std::nullopt,
                            .gate_bias = std::nullopt};
  if (type == "gated") {
    head.gate = place.exact("gate_proj", rank, target.hidden_size + rank);
    head.gate_bias = place.vector("gate_proj.bias", {rank}, {});
  }
  return head;
}

std::optional<BlockDrafter::Confidence> confidence_head(const DrafterConfig& config, const WeightSource& root,
                                                        const std::optional<BlockDrafter::Markov>& markov) {
  const bool was_trained = config.nested.find<double>("confidence_head_alpha") > 0;
  if (!config.flag("enable_confidence_head", config.flag("use_confidence_head", was_trained))) return std::nullopt;
  const WeightSource place =
      root / (root.stores("confidence_proj.weight") ? "confidence_proj" : "confidence_head.proj");
  const int hidden = root.trunk().hidden_size;
  // Without the key, the stored width tells.
  constexpr std::string_view kWithMarkov = "confidence_head_with_markov";
  const Shape* stored = place.stored_shape("weight");
  const bool reads_markov = config.flag(kWithMarkov, markov && stored != nullptr && *stored != Shape{1, hidden});
  if (reads_markov && !markov) config.holder(kWithMarkov).refuse(kWithMarkov, "but markov_rank is not above 0");
  const int size = hidden + (reads_markov ? markov->embed.cols : 0);
  return BlockDrafter::Confidence{
      .weight = place.vector("weight", {1, size}, Range::with_deviation(1 / std::sqrt(size))),
      .bias = place.vector("bias", {1}, {.center = 1, .spread = 0}),
      .reads_markov = reads_markov};
}

}  // namespace

DrafterCore dflash_core(const DrafterConfig& config, const WeightSource& root, const Model& target) {
  refuse_variants(config);
  const bool is_torchspec = config.has_latent_attention() || root.stores("context_proj.weight");
  const ModuleNames names = is_torchspec ? ModuleNames{"context_proj", "context_norm", "final_norm"}
                                         : ModuleNames{"fc", "hidden_norm", "norm"};
  const int layers = root.trunk().layers;
  Features features =
      tapped_features(config, root, target, tapped_layers(config, count_layers(target), layers), names.fusion);

  const bool is_dspark = config.is_named("DSpark") || config.has("projector_type");
  BlockDrafter body;
  body.context_norm = root.norm(names.context_norm);
  for (int index = 0; index < layers; ++index) {
    const WeightSource layer = root / "layers" / index;
    body.layers.push_back({.attention = drafter_attention(config, layer, /*has_head_norms=*/true),
                           .causal = is_causal(config, index),
                           .window = window_of(config, index, layers),
                           .mlp = feed_forward(config.layers, layer)});
  }
  body.anchor_drafts =
      config.flag("sample_from_anchor", config.flag("shift_label", !config.flag("dspark_bonus_anchor", !is_dspark)));
  body.block_size = config.holder("block_size")
                        .integer("block_size", body.anchor_drafts ? 1 : 2, BlockDrafter::kMaxBlockSize,
                                 is_dspark ? kDsparkBlockSize : kDflashBlockSize);
  body.mask_token = config.holder("mask_token_id").integer("mask_token_id", 0, target.vocabulary_size - 1);
  body.markov = markov_head(config, root, target);
  body.confidence = confidence_head(config, root, body.markov);
  return {std::move(features), std::move(body), root.norm(names.final_norm)};
}

}  // namespace headrace
