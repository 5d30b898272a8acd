#include "backend/tiny_models.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <string>

#include "backend/tiny_builder.h"
#include "core/error.h"

namespace headrace::testing {
namespace {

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

template <typename T>
StoredValues stored(DType dtype, const std::vector<T>& values) {
  return {dtype, reinterpret_cast<const std::byte*>(values.data())};
}

}  // namespace

Model tiny_model(Family family, WeightFormat format, std::optional<DrafterKind> drafter, int members) {
  const int hidden = family == Family::kDense ? 192 : 256;
  Builder make(hidden, format, members);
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
