#include "backend/cuda/placer.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "core/error.h"

namespace headrace::cuda {
namespace {

bool is_like_routed(const Experts& block) {
  const Weight& shared = block.shared->gate;
  const Weight& routed = block.routed.front().gate;
  return !block.latent && !block.spans_groups && shared.rows == routed.rows && shared.format == routed.format;
}

}  // namespace

Norm Placer::place(const RmsNorm& norm) {
  return {norm.weight.size() > 0 ? store_.floats({&norm.weight}) : nullptr, norm.epsilon};
}

Matrix Placer::place_once(const Weight& weight) {
  const auto [entry, is_new] = placed_.try_emplace(weight.name);
  if (is_new) entry->second = store_.matrix({&weight});
  return entry->second;
}

Mixer Placer::place(const DeltaRule& block) {
  const auto* channel_decay = std::get_if<DeltaRule::ChannelDecay>(&block.decay);
  const auto* low_rank_gate = std::get_if<DeltaRule::LowRank>(&block.gate);
  const Weight& decay =
      channel_decay ? channel_decay->projection.down : std::get<DeltaRule::HeadDecay>(block.decay).projection;
  const Weight& gate = low_rank_gate ? low_rank_gate->down : std::get<Weight>(block.gate);
  const auto up = [&](const DeltaRule::LowRank& pair) {
    return static_cast<const bf16*>(store_.matrix({&pair.up}).data);
  };
  return {.inputs = project({&block.query, &block.key, &block.value, &gate, &decay, &block.beta}),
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

// Projected: compress | gate | query
Mixer Placer::place(const LatentAttention& block, AttentionMask mask) {
  WeightStore::Parts inputs = {&block.compress};
  if (block.gate) inputs.push_back(&*block.gate);
  const int first_gate = padded_rows(block.compress);
  const int first_query = first_gate + (block.gate ? padded_rows(*block.gate) : 0);
  std::optional<LowRankProjection> query;
  if (const auto& latent = block.query_latent) {
    query = {store_.matrix({&latent->down}), place(latent->norm), {store_.matrix({&block.query}), first_query}};
  } else {
    inputs.push_back(&block.query);
  }
  return {
      .inputs = project(inputs),
      .low_rank_input = query,
      .args = LatentAttentionArgs{.heads = block.heads,
                                  .scale = block.scale,
                                  .latent_norm = place(block.latent_norm),
                                  .expand = store_.matrix({&block.expand}),
                                  .frequencies = block.frequencies.empty() ? nullptr : store_.floats(block.frequencies),
                                  .mask = mask,
                                  .cache = next_cache(),
                                  .queries = memory_.projected.from(first_query),
                                  .compressed = memory_.projected.from(0),
                                  .gates = block.gate ? memory_.projected.from(first_gate) : PerToken<bf16>{},
                                  .out = memory_.mixed,
                                  .limits = memory_.limits,
                                  .workspace = memory_.workspace},
      .output = store_.matrix({&block.output}),
      .end_cached = first_gate};
}

Mixer Placer::place(const GroupedAttention& block, AttentionMask mask) {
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
  const auto temperature = block.temperature.value_or(GroupedAttention::Temperature{});
  return {.inputs = project(inputs),
          .args = GroupedAttentionArgs{.shape = {block.heads, block.kv_heads, block.head_size},
                                       .scale = block.scale,
                                       .query_norm = block.query_norm ? place(*block.query_norm) : Norm{},
                                       .key_norm = block.key_norm ? place(*block.key_norm) : Norm{},
                                       .frequencies = store_.floats(block.frequencies),
                                       .rotary_pairs = rotary_pairs,
                                       .temperature_interval = temperature.interval,
                                       .temperature_gain = temperature.gain,
                                       .mask = mask,
                                       .cache = block.chunk > 0 ? next_chunk_cache() : next_cache(),
                                       .queries = memory_.projected.from(0),
                                       .keys = memory_.projected.from(first_key),
                                       .values = memory_.projected.from(first_value),
                                       .gates = block.gate ? memory_.projected.from(first_gate) : PerToken<bf16>{},
                                       .out = memory_.mixed,
                                       .limits = memory_.limits,
                                       .workspace = memory_.workspace},
          .output = store_.matrix({&block.output}),
          .first_cached = first_key,
          .end_cached = first_gate};
}

Mlp Placer::place(const FeedForward& block) { return stack({&block.mlp}); }

ExpertWeights Placer::place(const Experts& block) {
  if (block.count() > kMaxExperts || block.active > kMaxActiveExperts || block.groups > kMaxExpertGroups) {
    throw SetupError(
        fmt::format("the GPU kernels take up to {} of {} experts in {} groups, not {} of {} in {}; use --device cpu",
                    kMaxActiveExperts, kMaxExperts, kMaxExpertGroups, block.active, block.count(), block.groups));
  }
  std::vector<const GatedMlp*> mlps;
  mlps.reserve(block.routed.size() + 1);
  for (const GatedMlp& mlp : block.routed) mlps.push_back(&mlp);
  const bool stacks_shared = block.shared && is_like_routed(block);
  if (stacks_shared) mlps.push_back(&*block.shared);
  if (block.shared_gate && !stacks_shared && !sharing_.exists()) {
    throw SetupError(
        fmt::format("on the GPU a gated shared expert needs the width and format of the routed ones, "
                    "which {} lacks; use --device cpu",
                    block.shared->gate.name));
  }
  WeightStore::Parts router = {&block.router};
  if (block.shared_gate) router.push_back(&*block.shared_gate);

  ExpertWeights placed{.router = store_.matrix(router),
                       .selection_bias = block.selection_bias ? store_.floats({&*block.selection_bias})
                                                              : store_.floats(std::vector<float>(block.count())),
                       .routed = block.count(),
                       .active = block.active,
                       .groups = block.groups,
                       .active_groups = block.active_groups,
                       .scale = block.scale,
                       .renormalize = block.renormalize,
                       .softmax = block.scoring == Experts::Scoring::kSoftmax,
                       .ranks_logits = !block.selection_bias,
                       .scales_input = block.scales_input,
                       .has_shared_gate = block.shared_gate.has_value(),
                       .map = block.expert_map.empty() ? nullptr : store_.copy(std::span(block.expert_map)),
                       .absent = block.count() - static_cast<int>(block.routed.size()),
                       .mlps = stack(mlps)};
  if (block.shared && !stacks_shared) placed.separate_shared = stack({&*block.shared});
  if (const auto& latent = block.latent) {
    placed.latent = {store_.matrix({&latent->down}), place(latent->norm), store_.matrix({&latent->up})};
  }
  return placed;
}

MixSite Placer::place(const ResidualMix& mix) {
  if (mix.saves && saved_ == kMaxSavedResiduals) {
    throw SetupError(
        fmt::format("the GPU kernels save up to {} attention residuals; use --device cpu", kMaxSavedResiduals));
  }
  std::vector<float> score(mix.score.size());
  std::vector<float> norm(score.size());
  read_floats(mix.score, 0, mix.score.size(), score.data());
  read_floats(mix.norm.weight, 0, mix.score.size(), norm.data());
  std::ranges::transform(score, norm, score.begin(), std::multiplies{});
  return {store_.floats(score), mix.norm.epsilon, mix.saves ? saved_++ : saved_, mix.saves};
}

std::vector<Projection> Placer::project(const WeightStore::Parts& parts) {
  std::vector<Projection> projections;
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last =
        std::find_if(first, parts.end(), [&](const Weight* part) { return part->format != (*first)->format; });
    projections.push_back({store_.matrix({first, last}), projections.empty() ? 0 : projections.back().end_channel()});
    first = last;
  }
  return projections;
}

Mlp Placer::stack(const std::vector<const GatedMlp*>& mlps) {
  WeightStore::Parts gate_up;
  WeightStore::Parts down;
  for (const GatedMlp* mlp : mlps) {
    gate_up.insert(gate_up.end(), {&mlp->gate, &mlp->up});
    down.push_back(&mlp->down);
  }
  const int groups = static_cast<int>(mlps.size());
  const Situ situ = mlps.front()->situ.value_or(Situ{});
  return {store_.matrix(gate_up, groups), store_.matrix(down, groups), {situ.gate_limit, situ.up_limit}};
}

KvCache Placer::next_cache() { return {memory_.arena, layout_.kv_offsets.at(caches_++)}; }

KvCache Placer::next_chunk_cache() {
  KvCache cache = next_cache();
  cache.arena.page_tokens = layout_.chunks.value_or(ChunkLayout{}).page_tokens;
  cache.chunked = true;
  return cache;
}

}  // namespace headrace::cuda
