#include "backend/cuda/device_model.h"

#include <algorithm>

#include "backend/cuda/placer.h"

namespace headrace::cuda {
namespace {

std::optional<Matrix> place_if_any(const std::optional<Weight>& weight, WeightStore& store) {
  return weight ? std::optional(store.matrix({&*weight})) : std::nullopt;
}

template <typename... Kinds>
Layer place_layer(const std::variant<Kinds...>& any, Placer& placer, auto... options) {
  return std::visit([&](const auto& block) { return placer.layer(block, options...); }, any);
}

// Without its layers.
Network place_ends(const Embedding& embedding, const Logits& logits, Placer& placer) {
  return {.embedding = placer.place_once(embedding.table),
          .final_norm = placer.place(logits.norm),
          .head = placer.place_once(logits.head),
          .vocabulary = logits.head.whole_rows()};
}

DeviceFeatures place_features(const Features& features, Placer& placer) {
  DeviceFeatures placed{.taps_mixes = features.taps_mixes, .fuse = place_if_any(features.fuse, placer.store())};
  for (size_t i = 0; i < features.taps.size(); ++i) {
    const Norm norm = features.tap_norms.empty() ? Norm{} : placer.place(features.tap_norms[i]);
    placed.taps.push_back({static_cast<size_t>(features.taps[i]), norm});
  }
  if (features.joint_norm) placed.joint_norm = placer.place(*features.joint_norm);
  return placed;
}

DeviceChain place_body(const ChainDrafter& chain, std::vector<Layer>& layers, Placer& placer) {
  layers = {place_layer(chain.attention, placer), place_layer(chain.mlp, placer)};
  return {.embedding_norm = placer.place(chain.embedding_norm),
          .feature_norm = placer.place(chain.feature_norm),
          .join = place_if_any(chain.join, placer.store()),
          .starts_from_normed_feature = chain.starts_from_normed_feature,
          .feeds_back_normed = chain.feeds_back_normed};
}

DeviceBlock place_body(const BlockDrafter& block, std::vector<Layer>& layers, Placer& placer) {
  for (const BlockDrafter::Layer& layer : block.layers) {
    layers.push_back(place_layer(layer.attention, placer, AttentionMask{layer.causal, layer.window}));
    layers.push_back(placer.layer(layer.mlp));
  }
  WeightStore& store = placer.store();
  DeviceBlock placed{.context_norm = placer.place(block.context_norm),
                     .shape = {block.block_size, block.mask_token, block.anchor_drafts ? 0 : 1}};
  if (const auto& markov = block.markov) {
    placed.markov = {.embed = store.matrix({&markov->embed}),
                     .project = store.matrix({&markov->project}),
                     .gate = place_if_any(markov->gate, store),
                     .gate_bias = markov->gate_bias ? store.floats({&*markov->gate_bias}) : nullptr};
  }
  if (const auto& confidence = block.confidence) {
    placed.confidence = {store.floats({&confidence->weight}), store.floats({&confidence->bias}),
                         static_cast<int>(confidence->weight.size())};
  }
  return placed;
}

StepLimits drafting_limits(const Drafter& drafter, StepLimits limits) {
  if (const auto* block = std::get_if<BlockDrafter>(&drafter.body)) {
    limits.tokens = std::max(limits.tokens, limits.rows * block->block_size);
    limits.decode_row_tokens = std::max(limits.decode_row_tokens, block->block_size);
  }
  limits.context += drafter.reach();
  return limits;
}

DeviceDrafter place_drafter(const Drafter& drafter, const StepLimits& target_limits, Placer& placer) {
  DeviceDrafter placed{
      .features = place_features(drafter.features, placer),
      .network = place_ends(drafter.embedding, drafter.logits, placer),
      .head_tokens = drafter.head_tokens.empty() ? nullptr : placer.store().copy(std::span(drafter.head_tokens)),
      .max_drafts = drafter.max_drafts,
      .limits = drafting_limits(drafter, target_limits)};
  placer.set_limits(placed.limits);
  std::visit([&](const auto& body) { placed.body = place_body(body, placed.network.layers, placer); }, drafter.body);
  return placed;
}

}  // namespace

DeviceModel place_model(const Model& model, const CacheLayout& layout, const MixerMemory& memory, WeightStore& store) {
  const Sharing sharing = Sharing::of(model);
  Placer placer(layout, memory, sharing, store);
  DeviceModel placed{
      .hidden = model.hidden_size, .sharing = sharing, .target = place_ends(model.embedding, model.logits, placer)};
  for (const Block& block : model.blocks) placed.target.layers.push_back(place_layer(block, placer));
  for (const ResidualMix& mix : model.mixes) placed.mixes.push_back(placer.place(mix));
  if (model.drafter) placed.drafter = place_drafter(*model.drafter, memory.limits, placer);
  return placed;
}

}  // namespace headrace::cuda
