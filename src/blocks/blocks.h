// The coarse blocks that every model is made of. Each reads the residual stream through its own norm and adds its
// output to the stream. `name(x)` below is the product of that matrix and x, the normalised input.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "blocks/weights.h"

namespace headrace {

// weight * x / sqrt(mean(x^2) + epsilon)
struct RmsNorm {
  Weight weight;
  float epsilon = 0;
};

// Starts the residual stream.
struct Embedding {
  Weight table;  // [vocabulary, hidden]
};

// Kimi Delta Attention. Each head keeps a state S [value, key] and, for each token:
//
//   q, k, v = silu(causal convolution of query(x), key(x), value(x));   q = l2(q) / sqrt(kHeadSize);   k = l2(k)
//   g = -exp(decay_log_rate) * softplus(decay_up(decay_down(x)) + decay_bias)      one per key channel, unbounded
//   S = S diag(exp g);   S += sigmoid(beta(x)) (v - S k) k^T
//   result = output(head_norm(S q) * sigmoid(gate_up(gate_down(x))))
struct DeltaRule {
  static constexpr int kHeadSize = 128;  // Of keys and values, and the rank of the decay's and the gate's projections.
  static constexpr int kFilterTaps = 4;  // The last tap meets the current token.

  RmsNorm norm;
  int heads = 0;
  Weight query, key, value;                       // [heads * kHeadSize, hidden]
  Weight query_filter, key_filter, value_filter;  // [heads * kHeadSize, kFilterTaps]
  Weight decay_down, gate_down;                   // [kHeadSize, hidden]
  Weight decay_up, gate_up;                       // [heads * kHeadSize, kHeadSize], never quantised
  Weight decay_bias;                              // [heads * kHeadSize]
  Weight decay_log_rate;                          // [heads]
  Weight beta;                                    // [heads, hidden]
  RmsNorm head_norm;                              // [kHeadSize]
  Weight output;                                  // [hidden, heads * kHeadSize]

  // A sequence's state is S in fp32, [heads][value][key], and then the convolution's last inputs in the cache's type,
  // [kFilterTaps - 1][query | key | value], oldest first.
  int64_t state_values() const { return int64_t{heads} * kHeadSize * kHeadSize; }
  int64_t window_values() const { return int64_t{kFilterTaps - 1} * 3 * heads * kHeadSize; }
};

// Multi-head latent attention without positions:
//
//   c | r = compress(x);   c = latent_norm(c);   k_h | v_h = expand(c), head after head
//   result = output(causal softmax(scale * query(x)_h . (k_h | r)) applied to v_h)
struct LatentAttention {
  static constexpr int kLatentSize = 512;
  static constexpr int kSharedKeySize = 64;  // r, the part of the key that all heads share.
  static constexpr int kHeadSize = 128;      // Of k_h and of v_h.

  RmsNorm norm;
  int heads = 0;
  float scale = 0;
  Weight query;         // [heads * (kHeadSize + kSharedKeySize), hidden]
  Weight compress;      // [kLatentSize + kSharedKeySize, hidden]
  RmsNorm latent_norm;  // [kLatentSize]
  Weight expand;        // [heads * 2 * kHeadSize, kLatentSize], never quantised
  Weight output;        // [hidden, heads * kHeadSize]

  // Each token caches c | r.
  static constexpr int cached_values() { return kLatentSize + kSharedKeySize; }
};

// Grouped-query attention. Queries and keys are normalised per head if the norms exist, and then rotated: channels i
// and i + head_size / 2 turn by the angle position * frequencies[i].
struct GroupedAttention {
  RmsNorm norm;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  Weight query;       // [heads * head_size, hidden]
  Weight key, value;  // [kv_heads * head_size, hidden]
  std::optional<RmsNorm> query_norm, key_norm;
  std::vector<float> frequencies;  // [head_size / 2]
  Weight output;                   // [hidden, heads * head_size]

  // Each token caches its keys, head after head, and then its values.
  int cached_values() const { return 2 * kv_heads * head_size; }
};

// down(silu(gate(x)) * up(x))
struct GatedMlp {
  Weight gate, up;  // [width, hidden]
  Weight down;      // [hidden, width]
};

struct FeedForward {
  RmsNorm norm;
  GatedMlp mlp;
};

// A mixture of experts behind a sigmoid router:
//
//   s = sigmoid(router(x)) in fp32;   picked = the `active` largest of s + selection_bias, lower index first on a tie
//   result = shared(x) + sum over picked of scale * s_e / (renormalize ? sum of picked s + 1e-20 : 1) * routed_e(x)
struct Experts {
  RmsNorm norm;
  Weight router;          // [routed.size(), hidden], never quantised
  Weight selection_bias;  // [routed.size()]
  int active = 0;
  float scale = 1;
  bool renormalize = true;
  std::vector<GatedMlp> routed;
  std::optional<GatedMlp> shared;  // As wide as a routed expert.
};

// Ends the residual stream.
struct Logits {
  RmsNorm norm;
  Weight head;  // [vocabulary, hidden], never quantised. When tied, it has the name of the embedding's table.
};

using Block = std::variant<DeltaRule, LatentAttention, GroupedAttention, FeedForward, Experts>;

}  // namespace headrace
