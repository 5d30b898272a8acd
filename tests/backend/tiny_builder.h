// Makes the parts of the tiny models. A weight's values depend only on how many were made before it.
#pragma once

#include <cmath>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "backend/tiny_models.h"

namespace headrace::testing {

class Builder {
 public:
  Builder(int hidden, WeightFormat format, int members = 1)
      : hidden_(hidden),
        members_(members),
        expert_format_(format),
        format_(is_4bit(format) || format == WeightFormat::kFp8Channel ? WeightFormat::kBFloat16 : format) {}

  Weight weight(int rows, int cols, WeightFormat format, float center, float spread) {
    ++count_;
    return {.name = std::to_string(count_),
            .rows = rows,
            .cols = cols,
            .format = format,
            .values = RandomValues{random_bits(1, count_), center, spread}};
  }

  Weight vector(int size, float center, float spread) {
    return weight(1, size, WeightFormat::kFloat32, center, spread);
  }
  RmsNorm norm(int size) { return {vector(size, 1, 0.3F), 1e-5F}; }

  // Its outputs are `gain` times as large as its inputs.
  Weight matrix(int rows, int cols, float gain = 1) {
    return weight(rows, cols, format_, 0, gain * std::sqrt(3.0F / static_cast<float>(cols)));
  }

  Weight unquantized(int rows, int cols, float gain = 1) {
    Weight result = matrix(rows, cols, gain);
    if (format_ == WeightFormat::kFp8Block) result.format = WeightFormat::kBFloat16;
    return result;
  }

  DeltaRule kimi_delta_attention(int heads, std::optional<float> lower_bound = std::nullopt) {
    heads = std::lcm(heads, members_);
    DeltaRule block = delta_rule(heads, heads);
    block.decay = DeltaRule::ChannelDecay{low_rank(block.value.rows), lower_bound};
    block.decay_bias = vector(block.value.rows, -3, 4);  // From a memory of hundreds of tokens to almost none.
    block.gate = low_rank(block.value.rows);
    return block;
  }

  DeltaRule gated_delta_net(int heads, int key_heads) {
    heads = std::lcm(heads, members_);
    DeltaRule block = delta_rule(heads, key_heads);
    block.decay = DeltaRule::HeadDecay{matrix(heads, hidden_)};
    block.decay_bias = vector(heads, -4, 2);  // Long memories, so that an early fault still shows late.
    block.gate = matrix(block.value.rows, hidden_);
    block.gate_activation = DeltaRule::GateActivation::kSilu;
    return block;
  }

  DeltaRule partly_quantized_delta_net(int heads, int key_heads) {
    DeltaRule block = gated_delta_net(heads, key_heads);
    block.decay = DeltaRule::HeadDecay{unquantized(block.heads, hidden_)};
    block.beta = unquantized(block.heads, hidden_);
    return block;
  }

  LatentAttention latent_attention(int heads) {
    using Block = LatentAttention;
    heads = std::lcm(heads, members_);
    return {.norm = norm(hidden_),
            .heads = heads,
            .scale = 1 / std::sqrt(192.0F),
            .query = matrix(heads * (Block::kHeadSize + Block::kSharedKeySize), hidden_, kQueryGain),
            .compress = matrix(Block::cached_values(), hidden_),
            .latent_norm = norm(Block::kLatentSize),
            .expand = unquantized(heads * 2 * Block::kHeadSize, Block::kLatentSize),
            .output = matrix(hidden_, heads * Block::kHeadSize)};
  }

  LatentAttention low_rank_attention(int heads, int rank) {
    LatentAttention block = latent_attention(heads);
    block.query_latent = {matrix(rank, hidden_), norm(rank)};
    block.query = matrix(block.query.rows, rank, kQueryGain);
    return block;
  }

  LatentAttention rotary_latent_attention(int heads) {
    LatentAttention block = low_rank_attention(heads, 128);
    block.frequencies = frequencies(LatentAttention::kSharedKeySize);
    return block;
  }

  GroupedAttention grouped_attention(int heads, int kv_heads, int size, bool has_head_norms) {
    heads = std::lcm(heads, members_);
    GroupedAttention block{.norm = norm(hidden_),
                           .heads = heads,
                           .kv_heads = kv_heads,
                           .head_size = size,
                           .scale = kQueryGain / std::sqrt(static_cast<float>(size)),
                           .query = matrix(heads * size, hidden_),
                           .key = matrix(kv_heads * size, hidden_),
                           .value = matrix(kv_heads * size, hidden_),
                           .output = matrix(hidden_, heads * size)};
    if (has_head_norms) {
      block.query_norm = norm(size);
      block.key_norm = norm(size);
    }
    block.frequencies = frequencies(size);
    return block;
  }

  GroupedAttention gated_attention(int heads, int kv_heads, int size) {
    GroupedAttention block = grouped_attention(heads, kv_heads, size, true);
    block.gate = matrix(block.heads * size, hidden_);
    block.frequencies.resize(size / 8);
    return block;
  }

  GatedMlp mlp(int width) { return mlp(width, hidden_, format_); }
  GatedMlp mlp(int width, int channels, WeightFormat format) {
    GatedMlp result{matrix(width, channels), matrix(width, channels), matrix(channels, width), situ_};
    result.gate.format = result.up.format = result.down.format = format;
    return result;
  }
  FeedForward feed_forward(int width) { return {norm(hidden_), mlp(width)}; }

  Experts experts(int count, int active, int width) {
    Experts block{.norm = norm(hidden_),
                  .router = unquantized(count, hidden_),
                  .selection_bias = vector(count, 0, 0.1F),
                  .active = active,
                  .scale = 1.2F,
                  .shared = mlp(width)};
    for (int i = 0; i < count; ++i) block.routed.push_back(mlp(width, hidden_, expert_format_));
    return block;
  }

  Experts softmax_experts(int count, int active, int width) {
    Experts block = experts(count, active, width);
    block.scoring = Experts::Scoring::kSoftmax;
    block.selection_bias.reset();
    block.scale = 1;
    block.shared_gate = unquantized(1, hidden_);
    return block;
  }

  Experts latent_experts(int count, int active, int width, int rank) {
    Experts block = experts(count, active, width);
    block.latent = {matrix(rank, hidden_), norm(rank), matrix(hidden_, rank)};
    for (GatedMlp& expert : block.routed) expert = mlp(width, rank, expert_format_);
    block.shared = mlp(2 * width);
    return block;
  }

  Experts grouped_experts(int count, int active, int width) {
    Experts block = experts(count, active, width);
    block.groups = count / 2;
    block.active_groups = active;
    return block;
  }

  Experts input_scaling_experts(int count, int width) {
    Experts block = experts(count, 1, width);
    block.selection_bias.reset();
    block.scale = 1;
    block.renormalize = false;
    block.scales_input = true;
    return block;
  }

  std::vector<Block> kimi_k3() {
    situ_ = Situ{.gate_limit = 2, .up_limit = 3};  // Low enough to act on these values.
    DeltaRule delta = kimi_delta_attention(2, -5);
    delta.gate = matrix(delta.value.rows, hidden_);
    LatentAttention attention = low_rank_attention(4, 128);
    attention.gate = matrix(attention.output.cols, hidden_);
    return {delta, feed_forward(256), attention, latent_experts(8, 3, 256, 128)};
  }

  // The chunks' edges fall inside tiles.
  std::vector<Block> llama4() {
    GroupedAttention chunked = grouped_attention(5, 1, 128, true);
    chunked.chunk = 88;
    GroupedAttention whole = grouped_attention(5, 1, 128, false);
    whole.frequencies.clear();
    whole.temperature = {.interval = 50, .gain = 0.3F};
    return {chunked, feed_forward(256), whole, input_scaling_experts(8, 128)};
  }

  // Every mixer saves.
  std::vector<ResidualMix> mixes(int blocks) {
    std::vector<ResidualMix> all;
    for (int site = 0; site <= blocks; ++site) {
      const float spread = std::sqrt(3.0F / static_cast<float>(hidden_));
      all.push_back({norm(hidden_), vector(hidden_, 0, spread), site % 2 == 0 && site < blocks});
    }
    return all;
  }

 private:
  static constexpr float kQueryGain = 2;  // Sharpens attention, so that a wrong token in the cache shows.
  static constexpr int kHeadSize = DeltaRule::kHeadSize;

  static std::vector<float> frequencies(int size) {
    std::vector<float> all;
    for (int i = 0; i < size; i += 2) all.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / size)));
    return all;
  }

  DeltaRule::LowRank low_rank(int width) { return {matrix(kHeadSize, hidden_), unquantized(width, kHeadSize)}; }
  Weight filter(int heads) {
    return weight(heads * kHeadSize, DeltaRule::kFilterTaps, WeightFormat::kFloat32, 0, 0.8F);
  }

  // All but the decay and the gate.
  DeltaRule delta_rule(int heads, int key_heads) {
    return {.norm = norm(hidden_),
            .heads = heads,
            .key_heads = key_heads,
            .query = matrix(key_heads * kHeadSize, hidden_),
            .key = matrix(key_heads * kHeadSize, hidden_),
            .value = matrix(heads * kHeadSize, hidden_),
            .query_filter = filter(key_heads),
            .key_filter = filter(key_heads),
            .value_filter = filter(heads),
            .decay_log_rate = vector(heads, 0, 1),
            .beta = matrix(heads, hidden_),
            .head_norm = norm(kHeadSize),
            .output = matrix(hidden_, heads * kHeadSize)};
  }

  int hidden_, members_;
  WeightFormat expert_format_, format_;
  std::optional<Situ> situ_;
  int count_ = 0;
};

Drafter drafter_of(DrafterKind kind, const Model& target, Builder& make);

}  // namespace headrace::testing
