// The coarse blocks that every model is made of. Each reads the residual stream through its own norm and adds its
// output to the stream. `name(x)` below is the product of that matrix and x, the normalised input. Each
// matrix has its own format: a checkpoint may quantise only some of those that read x.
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

// Multi-head latent attention:
//
//   q = query(x),   or query(query_latent.norm(query_latent.down(x)))
//   c | r = compress(x);   c = latent_norm(c);   k_h | v_h = expand(c), head after head
//   o_h = causal softmax(scale * q_h . (k_h | r)) applied to v_h
//   result = output(o),   or output(o * sigmoid(gate(x)))
//
// With frequencies, r (before it is cached) and the last kSharedKeySize channels of each q_h are rotated: their
// channels i and i + kSharedKeySize / 2 turn by the angle position * frequencies[i].
struct LatentAttention {
  static constexpr int kLatentSize = 512;
  static constexpr int kSharedKeySize = 64;  // r, the part of the key that all heads share.
  static constexpr int kHeadSize = 128;      // Of k_h and of v_h.

  struct QueryLatent {
    Weight down;   // [rank, hidden]
    RmsNorm norm;  // [rank]
  };

  RmsNorm norm;
  int heads = 0;
  float scale = 0;
  Weight query;         // [heads * (kHeadSize + kSharedKeySize), hidden or rank]
  Weight compress;      // [kLatentSize + kSharedKeySize, hidden]
  RmsNorm latent_norm;  // [kLatentSize]
  Weight expand;        // [heads * 2 * kHeadSize, kLatentSize], never quantised
  Weight output;        // [hidden, heads * kHeadSize]
  std::optional<QueryLatent> query_latent = {};
  std::optional<Weight> gate = {};      // [heads * kHeadSize, hidden]
  std::vector<float> frequencies = {};  // None, or kSharedKeySize / 2.

  // Each token caches c | r.
  static constexpr int cached_values() { return kLatentSize + kSharedKeySize; }
};

// Grouped-query attention. Queries and keys are normalised per head if the norms exist, and then rotated: with n
// frequencies, channels i and i + n turn by the angle position * frequencies[i], and those from 2n on stay as they are.
// With a gate, the heads' results are multiplied by sigmoid(gate(x)) before `output`.
struct GroupedAttention {
  // Multiplies the query at `position`, counted from 0, by 1 + gain * ln(1 + floor((position + 1) / interval)).
  struct Temperature {
    int interval = 0;
    float gain = 0;
  };

  RmsNorm norm;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  Weight query;                // [heads * head_size, hidden]
  Weight key, value;           // [kv_heads * head_size, hidden]
  std::optional<Weight> gate;  // [heads * head_size, hidden]
  std::optional<RmsNorm> query_norm, key_norm;
  std::vector<float> frequencies;  // From none to head_size / 2.
  Weight output;                   // [hidden, heads * head_size]
  int chunk = 0;  // If not 0, position t attends to s <= t only if s / chunk == t / chunk. The same in a model's blocks
                  // that have one.
  std::optional<Temperature> temperature = {};

  // Each token caches the keys and values of its KV heads.
  int cached_values() const { return 2 * kv_heads * head_size; }
};

// Takes the place of silu(g) * u, in fp32:   gate_limit * tanh(g / gate_limit) * sigmoid(g) * up_limit * tanh(u /
// up_limit)
struct Situ {
  float gate_limit = 0;
  float up_limit = 0;
};

// down(silu(gate(x)) * up(x)). The three have one format.
struct GatedMlp {
  Weight gate, up;  // [width, hidden]
  Weight down;      // [hidden, width]
  std::optional<Situ> situ = {};
};

struct FeedForward {
  RmsNorm norm;
  GatedMlp mlp;
};

// A mixture of experts:
//
//   s = scoring(router(x)) in fp32;   picked = the `active` largest of s + selection_bias, lower index first on a tie
//   w_e = scale * s_e / (renormalize ? sum of picked s + 1e-20 : 1)
//   u = x,   or latent.down(x)
//   m = sum over the picked experts that are held of w_e * routed_e(u),   or with scales_input of routed_e(w_e * u)
//   result = (m,   or latent.up(latent.norm(m)))  +  sigmoid(shared_gate(x)) * shared(x)
//
// kSigmoid without a selection_bias picks by router(x) itself, which does not saturate. With groups, the experts form
// that many equal runs, each worth the sum of its two largest s + selection_bias, and only experts of the best
// `active_groups` can be picked, again lower index first on a tie.
struct Experts {
  enum class Scoring : uint8_t { kSigmoid, kSoftmax };

  static constexpr int kNotHeld = -1;

  // The routed experts work on `rank` channels in place of `hidden`.
  struct Latent {
    Weight down;   // [rank, hidden]
    RmsNorm norm;  // [rank]
    Weight up;     // [hidden, rank]
  };

  RmsNorm norm;
  Weight router;  // [count(), hidden], never quantised
  Scoring scoring = Scoring::kSigmoid;
  std::optional<Weight> selection_bias;  // [count()], only with kSigmoid
  int active = 0;
  float scale = 1;
  bool renormalize = true;
  std::vector<GatedMlp> routed;       // Those that are held: at least one, all of one shape, format and activation.
  std::optional<GatedMlp> shared;     // With the same activation, but of any width and format.
  std::optional<Weight> shared_gate;  // [1, hidden], never quantised. Without it, the shared expert has weight 1.
  int groups = 1;                     // Above 1 only with a selection_bias, and with two experts or more in each.
  int active_groups = 1;
  bool scales_input = false;
  std::optional<Latent> latent = {};
  std::vector<int> expert_map = {};  // Each expert's index in `routed`, or kNotHeld. If empty, all are held, in order.
  bool spans_groups = false;         // In a shard: the routed experts also serve the other groups' tokens.

  int count() const { return router.rows; }
  int held_index(int expert) const { return expert_map.empty() ? expert : expert_map[expert]; }
};

// Attention residuals. Each token has a list of saved vectors, at first empty, beside its stream p. A block, or the
// logits, reads a mix of them in place of p, and still adds its output to p. All of it is in fp32:
//
//   sources = the saved vectors, and then p
//   x = sum over j of softmax(score . norm(source))_j * source_j
//   if `saves`, after x is formed:   append p to the saved vectors;   p = 0
struct ResidualMix {
  RmsNorm norm;
  Weight score;  // A vector [hidden]
  bool saves = false;
};

// Ends the residual stream.
struct Logits {
  RmsNorm norm;
  Weight head;  // [vocabulary, hidden], never quantised. When tied, it has the name of the embedding's table.
};

using Block = std::variant<DeltaRule, LatentAttention, GroupedAttention, FeedForward, Experts>;

}  // namespace headrace
