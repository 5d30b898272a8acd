#include "backend/tiny_models.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <string>

#include "core/error.h"

namespace headrace::testing {
namespace {

class Builder {
 public:
  Builder(int hidden, WeightFormat format)
      : hidden_(hidden),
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
    DeltaRule block = delta_rule(heads, heads);
    block.decay = DeltaRule::ChannelDecay{low_rank(block.value.rows), lower_bound};
    block.decay_bias = vector(block.value.rows, -3, 4);  // From a memory of hundreds of tokens to almost none.
    block.gate = low_rank(block.value.rows);
    return block;
  }

  DeltaRule gated_delta_net(int heads, int key_heads) {
    DeltaRule block = delta_rule(heads, key_heads);
    block.decay = DeltaRule::HeadDecay{matrix(heads, hidden_)};
    block.decay_bias = vector(heads, -4, 2);  // Long memories, so that an early fault still shows late.
    block.gate = matrix(block.value.rows, hidden_);
    block.gate_activation = DeltaRule::GateActivation::kSilu;
    return block;
  }

  DeltaRule partly_quantized_delta_net(int heads, int key_heads) {
    DeltaRule block = gated_delta_net(heads, key_heads);
    block.decay = DeltaRule::HeadDecay{unquantized(heads, hidden_)};
    block.beta = unquantized(heads, hidden_);
    return block;
  }

  LatentAttention latent_attention(int heads) {
    using Block = LatentAttention;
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
    block.gate = matrix(heads * size, hidden_);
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

  int hidden_;
  WeightFormat expert_format_, format_;
  std::optional<Situ> situ_;
  int count_ = 0;
};

std::vector<Block> blocks_of(Family family, Builder& make) {
  switch (family) {
    case Family::kDense:
      return {make.grouped_attention(6, 2, 64, false), make.feed_forward(320), make.grouped_attention(2, 1, 128, true),
              make.feed_forward(320)};
    case Family::kHybrid:
      return {make.kimi_delta_attention(2), make.feed_forward(384),       make.latent_attention(4),
              make.experts(8, 2, 128),      make.kimi_delta_attention(2), make.experts(8, 2, 128)};
    case Family::kMixed:
      return {make.partly_quantized_delta_net(4, 2), make.feed_forward(128), make.gated_attention(8, 2, 256),
              make.feed_forward(128)};
    case Family::kKimiK3:
      return make.kimi_k3();
    case Family::kKimiK2:
      return {make.rotary_latent_attention(4), make.feed_forward(256), make.rotary_latent_attention(4),
              make.grouped_experts(8, 2, 128)};
    case Family::kLlama4:
      return make.llama4();
    case Family::kGated:
      return {make.gated_delta_net(4, 2), make.softmax_experts(8, 2, 128), make.gated_attention(8, 2, 256),
              make.softmax_experts(8, 2, 128)};
  }
  broken_invariant("a family has no blocks");
}

// Two thirds of the vocabulary.
std::vector<Token> reduced_vocabulary() {
  std::vector<Token> tokens;
  for (Token token = 0; token < kTinyVocabulary; ++token) {
    if (token % 3 != 1) tokens.push_back(token);
  }
  return tokens;
}

// As EAGLE-3 has it: without a norm, and with inputs of twice the width.
void read_joint_input(RmsNorm& norm, std::initializer_list<Weight*> inputs) {
  norm = {};
  for (Weight* weight : inputs) {
    weight->cols *= 2;
    std::get<RandomValues>(weight->values).spread /= std::sqrt(2.0F);
  }
}

ChainDrafter chain_of(DrafterKind kind, int hidden, Builder& make) {
  ChainDrafter chain{.embedding_norm = make.norm(hidden),
                     .feature_norm = make.norm(hidden),
                     .starts_from_normed_feature = kind == DrafterKind::kEagle,
                     .mlp = make.feed_forward(256),
                     .feeds_back_normed = kind == DrafterKind::kMtp || kind == DrafterKind::kLatentEagle};
  if (kind == DrafterKind::kMtp || kind == DrafterKind::kLatentMtp) chain.join = make.matrix(hidden, 2 * hidden);
  if (kind == DrafterKind::kMtp) {
    chain.attention = make.gated_attention(8, 2, 256);
    chain.mlp = make.softmax_experts(8, 2, 128);
  } else if (kind == DrafterKind::kLatentMtp) {
    chain.attention = make.rotary_latent_attention(4);
    chain.mlp = make.grouped_experts(8, 2, 128);
  } else if (kind == DrafterKind::kEagle) {
    auto& block = chain.attention.emplace<GroupedAttention>(make.grouped_attention(4, 2, 64, false));
    read_joint_input(block.norm, {&block.query, &block.key, &block.value});
  } else {
    auto& block = chain.attention.emplace<LatentAttention>(make.rotary_latent_attention(4));
    read_joint_input(block.norm, {&block.query_latent->down, &block.compress});
  }
  return chain;
}

BlockDrafter block_of(DrafterKind kind, int hidden, int head_rows, Builder& make) {
  constexpr int kRank = 64;
  BlockDrafter block{.context_norm = make.norm(hidden),
                     .block_size = kind == DrafterKind::kDflash ? BlockDrafter::kMaxBlockSize : kMaxDrafts,
                     .mask_token = kTinyVocabulary - 2,
                     .anchor_drafts = kind != DrafterKind::kDflash};
  for (int layer = 0; layer < 2; ++layer) {
    const AttentionBlock attention = kind == DrafterKind::kLatentDspark
                                         ? AttentionBlock(make.rotary_latent_attention(4))
                                         : make.grouped_attention(4, 1, 128, true);
    block.layers.push_back({.attention = attention, .mlp = make.feed_forward(256)});
  }
  if (kind == DrafterKind::kDflash) return block;

  const bool is_gated = kind == DrafterKind::kDspark;
  block.markov = {make.unquantized(kTinyVocabulary, kRank, 8), make.unquantized(head_rows, kRank)};
  block.confidence = {make.vector(hidden + (is_gated ? kRank : 0), 0, 0.1F), make.vector(1, 1, 0), is_gated};
  if (!is_gated) return block;
  block.markov->gate = make.unquantized(kRank, hidden + kRank);
  block.markov->gate_bias = make.vector(kRank, 0, 1);
  block.layers[0].causal = true;
  block.layers[0].window = 37;
  block.layers[1].window = 5;  // Less than the block.
  return block;
}

Drafter drafter_of(DrafterKind kind, const Model& target, Builder& make) {
  using enum DrafterKind;
  const int hidden = target.hidden_size;
  const int end = static_cast<int>(target.blocks.size());
  Drafter drafter{.embedding = target.embedding,
                  .logits = {make.norm(hidden), target.logits.head},
                  .max_drafts = kind < kDflash ? 3 : kMaxDrafts};
  if (kind == kEagle || kind == kLatentDspark) drafter.head_tokens = reduced_vocabulary();
  if (kind == kLatentMtp || !drafter.head_tokens.empty()) {
    const int rows = kind == kLatentMtp ? kTinyVocabulary : static_cast<int>(drafter.head_tokens.size());
    drafter.embedding = {make.unquantized(kTinyVocabulary, hidden, 16)};
    drafter.logits.head = make.unquantized(rows, hidden, 2);
  }

  Features& features = drafter.features;
  features.taps = kind <= kLatentMtp ? std::vector{end} : std::vector{0, 2, end};
  features.taps_mixes = kind == kLatentDspark;
  if (kind > kLatentMtp) features.fuse = make.matrix(hidden, 3 * hidden);
  if (kind == kMtp) features.tap_norms = {target.logits.norm};
  if (kind == kLatentEagle) features.tap_norms = {make.norm(hidden), make.norm(hidden), make.norm(hidden)};
  if (kind == kEagle) features.joint_norm = make.norm(3 * hidden);

  if (kind < kDflash) {
    drafter.body = chain_of(kind, hidden, make);
  } else {
    drafter.body = block_of(kind, hidden, drafter.logits.head.rows, make);
  }
  return drafter;
}

template <typename T>
StoredValues stored(DType dtype, const std::vector<T>& values) {
  return {dtype, reinterpret_cast<const std::byte*>(values.data())};
}

}  // namespace

Model tiny_model(Family family, WeightFormat format, std::optional<DrafterKind> drafter) {
  const int hidden = family == Family::kDense ? 192 : 256;
  Builder make(hidden, format);
  Model model{.hidden_size = hidden,
              .vocabulary_size = kTinyVocabulary,
              .max_positions = kTinyPositions,
              .dtype = format == WeightFormat::kFloat32 ? DType::kFloat32 : DType::kBFloat16,
              .embedding = {make.unquantized(kTinyVocabulary, hidden, 16)},
              .logits = {make.norm(hidden), make.unquantized(kTinyVocabulary, hidden, 2)}};
  model.blocks = blocks_of(family, make);
  if (family == Family::kKimiK3) model.mixes = make.mixes(static_cast<int>(model.blocks.size()));
  if (drafter) model.drafter = drafter_of(*drafter, model, make);
  return model;
}

std::vector<Experts*> expert_blocks(Model& model) {
  std::vector<Experts*> all;
  for (Block& block : model.blocks) {
    if (auto* experts = std::get_if<Experts>(&block)) all.push_back(experts);
  }
  return all;
}

Experts holding(const Experts& whole, const std::vector<int>& experts) {
  Experts part = whole;
  part.routed.clear();
  part.expert_map.assign(whole.count(), Experts::kNotHeld);
  for (const int expert : experts) {
    part.expert_map[expert] = static_cast<int>(part.routed.size());
    part.routed.push_back(whole.routed[expert]);
  }
  return part;
}

void StoredScales::set(Weight& weight, float scale) {
  const WeightFormat format = weight.format;
  const uint64_t seed = std::stoull(weight.name);
  if (!is_fp8(format) && !is_4bit(format)) {
    weight.values = RandomValues{seed, 0, scale};
    return;
  }
  std::vector<std::byte>& codes = bytes_.emplace_back(code_bytes(format, weight.size()));
  const int mask = is_fp8(format) ? 0xF7 : 0xFF;  // Leaves out E4M3's NaN.
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::byte>(random_bits(seed, i) & mask);

  const int size = format == WeightFormat::kMxfp4 ? 1 : format == WeightFormat::kInt4 ? 2 : 4;
  const uint32_t bits = std::bit_cast<uint32_t>(scale) >> (size == 1 ? 23 : 32 - 8 * size);
  std::vector<std::byte>& scales = bytes_.emplace_back(scale_bytes(format, weight.rows, weight.cols));
  for (size_t i = 0; i < scales.size(); i += size) std::memcpy(&scales[i], &bits, size);
  weight.values = PackedValues{format, codes.data(), scales.data()};
}

void StoredScales::set(GatedMlp& mlp, float scale) {
  for (Weight* weight : {&mlp.gate, &mlp.up, &mlp.down}) set(*weight, scale);
}

void StoredScales::degenerate(Experts& block) {
  set(block.routed[0], 0);
  set(block.routed[1], 1e-30F);
}

std::vector<float> spoil_embedding(Model& model, Token token) {
  Weight& weight = model.embedding.table;
  std::vector<float> table(weight.size());
  read_floats(weight, 0, weight.size(), table.data());
  std::fill_n(&table[token * weight.cols], weight.cols, NAN);
  weight.values = stored(DType::kFloat32, table);
  return table;
}

// The blocks add nothing to a stream of ones, and each row of the head is a logit in two BF16 parts, then zeros.
ConstantModel::ConstantModel(std::span<const float> logits, std::span<const float> drafter_logits) {
  constexpr int kHidden = 128;
  const int vocabulary = static_cast<int>(logits.size());
  Builder make(kHidden, WeightFormat::kBFloat16);
  const auto logits_of = [&](std::span<const float> values, std::vector<uint16_t>& head) {
    head.resize(values.size() * kHidden);
    for (int token = 0; token < vocabulary; ++token) {
      const float coarse = std::trunc(values[token] * 16) / 16;
      head[token * kHidden] = std::bit_cast<uint32_t>(coarse) >> 16;
      head[token * kHidden + 1] = std::bit_cast<uint32_t>(values[token] - coarse) >> 16;
    }
    Logits result{{make.vector(kHidden, 1, 0), 1e-12F}, make.matrix(vocabulary, kHidden)};
    result.head.values = stored(DType::kBFloat16, head);
    return result;
  };

  GroupedAttention attention = make.grouped_attention(2, 1, 64, false);
  attention.output = make.matrix(kHidden, attention.output.cols, 0);
  FeedForward feed_forward = make.feed_forward(128);
  feed_forward.mlp.down = make.matrix(kHidden, 128, 0);
  model_ = {.hidden_size = kHidden,
            .vocabulary_size = vocabulary,
            .max_positions = kTinyPositions,
            .embedding = {make.weight(vocabulary, kHidden, WeightFormat::kBFloat16, 1, 0)},
            .blocks = {attention, feed_forward},
            .logits = logits_of(logits, head_)};
  if (drafter_logits.empty()) return;

  ChainDrafter chain{.embedding_norm = make.norm(kHidden),
                     .feature_norm = make.norm(kHidden),
                     .join = make.weight(kHidden, 2 * kHidden, WeightFormat::kBFloat16, 0.125F, 0),
                     .attention = attention,
                     .mlp = feed_forward};
  model_.drafter = {.features = {.taps = {2}},
                    .embedding = model_.embedding,
                    .body = chain,
                    .logits = logits_of(drafter_logits, drafter_head_),
                    .max_drafts = 3};
}

std::vector<Token> random_tokens(int count, uint64_t seed, int vocabulary) {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<Token>(random_bits(random_bits(seed, 0), i) % vocabulary);
  return tokens;
}

}  // namespace headrace::testing
