#include "blocks/inventory.h"

namespace headrace {
namespace {

void append(WeightList& list, const WeightList& more) { list.insert(list.end(), more.begin(), more.end()); }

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

}  // namespace

WeightList weights_of(const GatedMlp& mlp) { return {&mlp.gate, &mlp.up, &mlp.down}; }

WeightList weights_of(const Block& block) {
  return std::visit([](const auto& kind) { return list_weights(kind); }, block);
}

WeightList weights_of(const Model& model) {
  WeightList list = {&model.embedding.table, &model.logits.norm.weight};
  if (model.logits.head.name != model.embedding.table.name) list.push_back(&model.logits.head);
  for (const Block& block : model.blocks) append(list, weights_of(block));
  for (const ResidualMix& mix : model.mixes) append(list, {&mix.norm.weight, &mix.score});
  return list;
}

int64_t resident_bytes(const Weight& weight) {
  return code_bytes(weight.format, weight.size()) + scale_bytes(weight.format, weight.rows, weight.cols);
}

}  // namespace headrace
