#include <cmath>
#include <initializer_list>

#include "backend/tiny_builder.h"

namespace headrace::testing {
namespace {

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

}  // namespace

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

}  // namespace headrace::testing
