// A neural drafter: a few more blocks, which guess the target's next tokens from its residual stream. It has the
// target's width, and its attention blocks cache their tokens in the same pages as the target's.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "blocks/blocks.h"
#include "core/ids.h"

namespace headrace {

// What a drafter reads of the target, for each token. Absent norms and an absent matrix pass their input on:
//
//   feature = fuse(joint_norm(tap_norms[0](h_0) | tap_norms[1](h_1) | ...))
struct Features {
  std::vector<int> taps;    // Ascending. h_i is the stream before this block, or, at blocks.size(), before the logits.
  bool taps_mixes = false;  // With attention residuals, h_i is the mix that is read there, and otherwise p.
  std::vector<RmsNorm> tap_norms;  // None, or one for each tap.
  std::optional<RmsNorm> joint_norm;
  std::optional<Weight> fuse;  // [hidden, taps * hidden]. Without it there is one tap.
};

using AttentionBlock = std::variant<LatentAttention, GroupedAttention>;

// MTP and EAGLE-3 make one draft in each pass. The row at position t has a feature f and the token x at t + 1, and
// predicts the token at t + 2:
//
//   j = embedding_norm(embedding(x)) | feature_norm(f)
//   MTP:       z = join(j);                  z += attention(attention.norm(z))
//   EAGLE-3:   z = f, or feature_norm(f);    z += attention(j)
//   z += mlp(z);   logits = head(norm(z))
//
// Rows of committed tokens have the target's features. The row after a draft has the z before it, or norm(z).
struct ChainDrafter {
  RmsNorm embedding_norm, feature_norm;
  std::optional<Weight> join;  // [hidden, 2 * hidden]. Without it, the attention block's `norm` has no weight.
  bool starts_from_normed_feature = false;
  AttentionBlock attention;
  std::variant<FeedForward, Experts> mlp;
  bool feeds_back_normed = false;
};

// DFlash and DSpark make all drafts in one pass, over a block that starts with the anchor: the token that was drawn
// last, at position p. Each attention block caches the key and value of context_norm(feature) for positions below p,
// without its own input norm. The block, which is the anchor and then mask tokens, runs through the layers at
// positions from p on and attends to that context and to itself.
struct BlockDrafter {
  static constexpr int kMaxBlockSize = 16;

  struct Layer {
    AttentionBlock attention;
    bool causal = false;  // Otherwise a token sees the whole block.
    int window = 0;       // If not 0, a token sees only positions that differ from its own by less.
    FeedForward mlp;
  };

  // With x the token before a slot's draft and h the slot's normed stream:
  //
  //   e = embed[x],   times sigmoid(gate(h | embed[x]) + gate_bias) if there is a gate;   logits += project(e)
  struct Markov {
    Weight embed;    // [the target's vocabulary, rank]
    Weight project;  // [the head's rows, rank]
    std::optional<Weight> gate, gate_bias;
  };

  // The chance that a draft is accepted if those before it are: sigmoid(weight . (h, or h | embed[x]) + bias).
  struct Confidence {
    Weight weight;
    Weight bias;  // [1]
    bool reads_markov = false;
  };

  RmsNorm context_norm;
  std::vector<Layer> layers;
  int block_size = 0;
  Token mask_token = 0;
  bool anchor_drafts = false;  // Slot j predicts position p + j + 1. Otherwise p + j, and slot 0 predicts nothing.
  std::optional<Markov> markov;
  std::optional<Confidence> confidence;
};

// A weight that has the name of one of the target's is that weight, and is resident once.
struct Drafter {
  Features features;
  Embedding embedding;
  std::variant<ChainDrafter, BlockDrafter> body;
  Logits logits;
  std::vector<Token> head_tokens;  // The token that each row of the head stands for. If empty, the row's own number.
  int max_drafts = 0;              // From 1 to kMaxDrafts, and no more than a block gives.

  // How many positions from the anchor's on it may write in its caches while it drafts.
  int reach() const {
    const auto* block = std::get_if<BlockDrafter>(&body);
    return block != nullptr ? block->block_size : max_drafts - 1;
  }
};

}  // namespace headrace
