#include "backend/cuda/layers.h"

#include <fmt/format.h>

#include "core/error.h"

namespace headrace::cuda {
namespace {

// Visits the blocks in order.
class Placer {
 public:
  Placer(const CacheLayout& layout, const MixerMemory& memory, WeightStore& store)
      : layout_(layout), memory_(memory), store_(store) {}

  Norm place(const RmsNorm& norm) { return {store_.floats({&norm.weight}), norm.epsilon}; }

  Mixer place(const DeltaRule& block) {
    const auto* channel_decay = std::get_if<DeltaRule::ChannelDecay>(&block.decay);
    const auto* low_rank_gate = std::get_if<DeltaRule::LowRank>(&block.gate);
    const Weight& decay =
        channel_decay ? channel_decay->projection.down : std::get<DeltaRule::HeadDecay>(block.decay).projection;
    const Weight& gate = low_rank_gate ? low_rank_gate->down : std::get<Weight>(block.gate);
    const auto up = [&](const DeltaRule::LowRank& pair) {
      return static_cast<const bf16*>(store_.matrix({&pair.up}).data);
    };
    return {
        .input = store_.matrix({&block.query, &block.key, &block.value, &gate, &decay, &block.beta}),
        .args = DeltaRuleArgs{.heads = block.heads,
                              .key_heads = block.key_heads,
                              .filters = store_.floats({&block.query_filter, &block.key_filter, &block.value_filter}),
                              .decay_up = channel_decay ? up(channel_decay->projection) : nullptr,
                              .gate_up = low_rank_gate ? up(*low_rank_gate) : nullptr,
                              .decay_bias = store_.floats({&block.decay_bias}),
                              .decay_log_rate = store_.floats({&block.decay_log_rate}),
                              .decay_lower_bound = channel_decay ? channel_decay->lower_bound.value_or(0) : 0,
                              .silu_gate = block.gate_activation == DeltaRule::GateActivation::kSilu,
                              .head_norm = place(block.head_norm),
                              .arena = memory_.arena,
                              .state_index = states_++,
                              .projected = memory_.projected,
                              .out = memory_.mixed,
                              .workspace = memory_.workspace},
        .output = store_.matrix({&block.output})};
  }

  Mixer place(const LatentAttention& block) {
    return {.input = store_.matrix({&block.query, &block.compress}),
            .args = LatentAttentionArgs{.heads = block.heads,
                                        .scale = block.scale,
                                        .latent_norm = place(block.latent_norm),
                                        .expand = store_.matrix({&block.expand}),
                                        .cache = next_cache(),
                                        .queries = projected_from(0),
                                        .compressed = projected_from(padded_rows(block.query)),
                                        .out = memory_.mixed,
                                        .limits = memory_.limits,
                                        .workspace = memory_.workspace},
            .output = store_.matrix({&block.output})};
  }

  Mixer place(const GroupedAttention& block) {
    if (block.head_size != 64 && block.head_size != 128 && block.head_size != 256) {
      throw SetupError(fmt::format("the GPU kernels take attention heads of 64, 128 or 256, not {}; use --device cpu",
                                   block.head_size));
    }
    const int rotary_pairs = static_cast<int>(block.frequencies.size());
    if (rotary_pairs % 8 != 0) {
      throw SetupError(
          fmt::format("the GPU kernels rotate a multiple of 16 channels, not {}; use --device cpu", 2 * rotary_pairs));
    }
    WeightStore::Parts inputs = {&block.query, &block.key, &block.value};
    if (block.gate) inputs.push_back(&*block.gate);
    const int first_key = padded_rows(block.query);
    const int first_value = first_key + padded_rows(block.key);
    const int first_gate = first_value + padded_rows(block.value);
    return {.input = store_.matrix(inputs),
            .args = GroupedAttentionArgs{.shape = {block.heads, block.kv_heads, block.head_size},
                                         .scale = block.scale,
                                         .query_norm = block.query_norm ? place(*block.query_norm) : Norm{},
                                         .key_norm = block.key_norm ? place(*block.key_norm) : Norm{},
                                         .frequencies = store_.floats(block.frequencies),
                                         .rotary_pairs = rotary_pairs,
                                         .cache = next_cache(),
                                         .queries = projected_from(0),
                                         .keys = projected_from(first_key),
                                         .values = projected_from(first_value),
                                         .gates = block.gate ? projected_from(first_gate) : PerToken<const bf16>{},
                                         .out = memory_.mixed,
                                         .limits = memory_.limits,
                                         .workspace = memory_.workspace},
            .output = store_.matrix({&block.output})};
  }

  Mlp place(const FeedForward& block) { return stack({&block.mlp}); }

  ExpertWeights place(const Experts& block) {
    const int routed = static_cast<int>(block.routed.size());
    if (routed > kMaxExperts || block.active > kMaxActiveExperts) {
      throw SetupError(fmt::format("the GPU kernels take up to {} of {} experts, not {} of {}; use --device cpu",
                                   kMaxActiveExperts, kMaxExperts, block.active, routed));
    }
    std::vector<const GatedMlp*> mlps;
    mlps.reserve(routed + 1);
    for (const GatedMlp& mlp : block.routed) mlps.push_back(&mlp);
    if (block.shared) mlps.push_back(&*block.shared);
    WeightStore::Parts router = {&block.router};
    if (block.shared_gate) router.push_back(&*block.shared_gate);
    return {.router = store_.matrix(router),
            .selection_bias = block.selection_bias ? store_.floats({&*block.selection_bias})
                                                   : store_.floats(std::vector<float>(routed)),
            .routed = routed,
            .active = block.active,
            .scale = block.scale,
            .renormalize = block.renormalize,
            .softmax = block.scoring == Experts::Scoring::kSoftmax,
            .has_shared_gate = block.shared_gate.has_value(),
            .mlps = stack(mlps)};
  }

 private:
  Mlp stack(const std::vector<const GatedMlp*>& mlps) {
    WeightStore::Parts gate_up;
    WeightStore::Parts down;
    for (const GatedMlp* mlp : mlps) {
      gate_up.insert(gate_up.end(), {&mlp->gate, &mlp->up});
      down.push_back(&mlp->down);
    }
    const int groups = static_cast<int>(mlps.size());
    return {store_.matrix(gate_up, groups), store_.matrix(down, groups)};
  }

  KvCache next_cache() { return {memory_.arena, layout_.kv_offsets.at(caches_++)}; }

  PerToken<const bf16> projected_from(int channel) const {
    const auto [data, stride] = memory_.projected;
    return {data == nullptr ? nullptr : data + channel, stride};
  }

  const CacheLayout& layout_;
  const MixerMemory& memory_;
  WeightStore& store_;
  int states_ = 0;
  int caches_ = 0;
};

}  // namespace

DeviceModel place_model(const Model& model, const CacheLayout& layout, const MixerMemory& memory, WeightStore& store) {
  Placer placer(layout, memory, store);
  DeviceModel placed{.hidden = model.hidden_size,
                     .vocabulary = model.vocabulary_size,
                     .embedding = store.matrix({&model.embedding.table})};
  for (const Block& any : model.blocks) {
    std::visit([&](const auto& block) { placed.layers.push_back({placer.place(block.norm), placer.place(block)}); },
               any);
  }
  placed.final_norm = placer.place(model.logits.norm);
  const bool is_tied = model.logits.head.name == model.embedding.table.name;
  placed.head = is_tied ? placed.embedding : store.matrix({&model.logits.head});
  return placed;
}

}  // namespace headrace::cuda
