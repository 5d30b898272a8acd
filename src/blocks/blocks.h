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

// The gated delta rule of Kimi Delta Attention and Gated DeltaNet. Each of `heads` heads keeps a state S [value, key],
// and head j takes its q and k from key head j / (heads / key_heads). For each token:
//
//   q, k, v = silu(causal convolution of query(x), key(x), value(x));   q = l2(q) / sqrt(kHeadSize);   k = l2(k)
//   a = decay(x) + decay_bias, one per key channel or one per head
//   g = -exp(decay_log_rate) * softplus(a),   or lower_bound * sigmoid(exp(decay_log_rate) * a)
//   S = S diag(exp g);   S += sigmoid(beta(x)) (v - S k) k^T
//   result = output(head_norm(S q) * gate_activation(gate(x)))
struct DeltaRule {
  static constexpr int kHeadSize = 128;  // Of keys and values, and the rank of a LowRank.
  static constexpr int kFilterTaps = 4;  // The last tap meets the current token.

  // up(down(x))
  struct LowRank {
    Weight down;  // [kHeadSize, hidden]
    Weight up;    // [heads * kHeadSize, kHeadSize], never quantised
  };
  struct ChannelDecay {
    LowRank projection;
    std::optional<float> lower_bound;  // Negative. Without it, g is unbounded.
  };
  struct HeadDecay {
    Weight projection;  // [heads, hidden]
  };
  enum class GateActivation : uint8_t { kSigmoid, kSilu };

  RmsNorm norm;
  int heads = 0;
  int key_heads = 0;                              // Divides `heads`.
  Weight query, key;                              // [key_heads * kHeadSize, hidden]
  Weight value;                                   // [heads * kHeadSize, hidden]
  Weight query_filter, key_filter, value_filter;  // [the projection's rows, kFilterTaps]
  std::variant<ChannelDecay, HeadDecay> decay;
  Weight decay_bias;                   // [heads * kHeadSize] or [heads], like the decay
  Weight decay_log_rate;               // [heads]
  Weight beta;                         // [heads, hidden]
  std::variant<LowRank, Weight> gate;  // A full matrix is [heads * kHeadSize, hidden].
  GateActivation gate_activation = GateActivation::kSigmoid;
  RmsNorm head_norm;  // [kHeadSize]
  Weight output;      // [hidden, heads * kHeadSize]

  // Of S. Every back end keeps it, its ring and the convolution's window as delta_rule/page.h lays down.
  int64_t state_values() const { return int64_t{heads} * kHeadSize * kHeadSize; }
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

// Grouped-query attention. Queries and keys are normalised per head if the norms exist, and then rotated: with n
// frequencies, channels i and i + n turn by the angle position * frequencies[i], and those from 2n on stay as they are.
// With a gate, the heads' results are multiplied by sigmoid(gate(x)) before `output`.
struct GroupedAttention {
  RmsNorm norm;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  Weight query;                // [heads * head_size, hidden]
  Weight key, value;           // [kv_heads * head_size, hidden]
  std::optional<Weight> gate;  // [heads * head_size, hidden]
  std::optional<RmsNorm> query_norm, key_norm;
  std::vector<float> frequencies;  // At most head_size / 2.
  Weight output;                   // [hidden, heads * head_size]

  // Each token caches the keys and values of its KV heads.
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

// A mixture of experts:
//
//   s = scoring(router(x)) in fp32;   picked = the `active` largest of s + selection_bias, lower index first on a tie
//   result = sum over picked of scale * s_e / (renormalize ? sum of picked s + 1e-20 : 1) * routed_e(x)
//            + sigmoid(shared_gate(x)) * shared(x)
struct Experts {
  enum class Scoring : uint8_t { kSigmoid, kSoftmax };

  RmsNorm norm;
  Weight router;  // [routed.size(), hidden], never quantised
  Scoring scoring = Scoring::kSigmoid;
  std::optional<Weight> selection_bias;  // [routed.size()], only with kSigmoid
  int active = 0;
  float scale = 1;
  bool renormalize = true;
  std::vector<GatedMlp> routed;
  std::optional<GatedMlp> shared;     // As wide as a routed expert.
  std::optional<Weight> shared_gate;  // [1, hidden], never quantised. Without it, the shared expert has weight 1.
};

// Ends the residual stream.
struct Logits {
  RmsNorm norm;
  Weight head;  // [vocabulary, hidden], never quantised. When tied, it has the name of the embedding's table.
};

using Block = std::variant<DeltaRule, LatentAttention, GroupedAttention, FeedForward, Experts>;

}  // namespace headrace
