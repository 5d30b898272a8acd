#include "blocks/inventory.h"

#include <string_view>
#include <unordered_set>

namespace headrace {
namespace {

void append(WeightList& list, const WeightList& more) { list.append_range(more); }

WeightList list_weights(const Weight& weight) { return {&weight}; }
WeightList list_weights(const DeltaRule::LowRank& pair) { return {&pair.down, &pair.up}; }

WeightList list_weights(const DeltaRule& block) {
  WeightList list = {
      &block.norm.weight,      &block.query,        &block.key,        &block.value,          &block.query_filter,
      &block.key_filter,       &block.value_filter, &block.decay_bias, &block.decay_log_rate, &block.beta,
      &block.head_norm.weight, &block.output};
  append(list, std::visit([](const auto& decay) { return list_weights(decay.projection); }, block.decay));
  append(list, std::visit([](const auto& gate) { return list_weights(gate); }, block.gate));
  return list;
}

WeightList list_weights(const LatentAttention& block) {
  WeightList list = {&block.norm.weight,        &block.query,  &block.compress,
                     &block.latent_norm.weight, &block.expand, &block.output};
  if (block.query_latent) append(list, {&block.query_latent->down, &block.query_latent->norm.weight});
  if (block.gate) list.push_back(&*block.gate);
  return list;
}

WeightList list_weights(const GroupedAttention& block) {
  WeightList list = {&block.norm.weight, &block.query, &block.key, &block.value, &block.output};
  if (block.gate) list.push_back(&*block.gate);
  if (block.query_norm) list.push_back(&block.query_norm->weight);
  if (block.key_norm) list.push_back(&block.key_norm->weight);
  return list;
}

WeightList list_weights(const FeedForward& block) {
  WeightList list = {&block.norm.weight};
  append(list, weights_of(block.mlp));
  return list;
}

WeightList list_weights(const Experts& block) {
  WeightList list = {&block.norm.weight, &block.router};
  if (block.selection_bias) list.push_back(&*block.selection_bias);
  if (block.shared_gate) list.push_back(&*block.shared_gate);
  if (block.latent) append(list, {&block.latent->down, &block.latent->norm.weight, &block.latent->up});
  for (const GatedMlp& expert : block.routed) append(list, weights_of(expert));
  if (block.shared) append(list, weights_of(*block.shared));
  return list;
}

template <typename... Kinds>
WeightList list_weights(const std::variant<Kinds...>& any);

WeightList list_weights(const ChainDrafter& chain) {
  WeightList list = {&chain.embedding_norm.weight, &chain.feature_norm.weight};
  if (chain.join) list.push_back(&*chain.join);
  append(list, list_weights(chain.attention));
  append(list, list_weights(chain.mlp));
  std::erase_if(list, [](const Weight* weight) { return weight->size() == 0; });  // EAGLE-3's attention has no norm.
  return list;
}

WeightList list_weights(const BlockDrafter& block) {
  WeightList list = {&block.context_norm.weight};
  for (const BlockDrafter::Layer& layer : block.layers) {
    append(list, list_weights(layer.attention));
    append(list, list_weights(layer.mlp));
  }
  if (const auto& markov = block.markov) {
    append(list, {&markov->embed, &markov->project});
    if (markov->gate) list.push_back(&*markov->gate);
    if (markov->gate_bias) list.push_back(&*markov->gate_bias);
  }
  if (block.confidence) append(list, {&block.confidence->weight, &block.confidence->bias});
  return list;
}

template <typename... Kinds>
WeightList list_weights(const std::variant<Kinds...>& any) {
  return std::visit([](const auto& kind) { return list_weights(kind); }, any);
}

}  // namespace

WeightList weights_of(const GatedMlp& mlp) { return {&mlp.gate, &mlp.up, &mlp.down}; }

WeightList weights_of(const Block& block) { return list_weights(block); }

WeightList weights_of(const Drafter& drafter) {
  const Features& features = drafter.features;
  WeightList list = {&drafter.embedding.table, &drafter.logits.norm.weight, &drafter.logits.head};
  for (const RmsNorm& norm : features.tap_norms) list.push_back(&norm.weight);
  if (features.joint_norm) list.push_back(&features.joint_norm->weight);
  if (features.fuse) list.push_back(&*features.fuse);
  append(list, list_weights(drafter.body));
  return list;
}

WeightList weights_of(const Model& model) {
  WeightList list = {&model.embedding.table, &model.logits.norm.weight};
  if (model.logits.head.name != model.embedding.table.name) list.push_back(&model.logits.head);
  for (const Block& block : model.blocks) append(list, weights_of(block));
  for (const ResidualMix& mix : model.mixes) append(list, {&mix.norm.weight, &mix.score});
  if (!model.drafter) return list;

  std::unordered_set<std::string_view> names;
  for (const Weight* weight : list) names.insert(weight->name);
  for (const Weight* weight : weights_of(*model.drafter)) {
    if (names.insert(weight->name).second) list.push_back(weight);
  }
  return list;
}

std::vector<const AttentionBlock*> attention_blocks(const Drafter& drafter) {
  if (const auto* chain = std::get_if<ChainDrafter>(&drafter.body)) return {&chain->attention};
  std::vector<const AttentionBlock*> blocks;
  for (const BlockDrafter::Layer& layer : std::get<BlockDrafter>(drafter.body).layers)
    blocks.push_back(&layer.attention);
  return blocks;
}

int64_t resident_bytes(const Weight& weight) {
  return code_bytes(weight.format, weight.size()) + scale_bytes(weight.format, weight.rows, weight.cols);
}

}  // namespace headrace
