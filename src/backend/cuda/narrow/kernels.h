// The kernels for steps of up to kMaxTokens tokens, whose time is the time to read the weights once.
//
// The norm between two blocks has no kernel of its own. The kernel that adds to the residual stream also stores the
// stream times the next norm's weight, and sums its squares; the product that follows divides its results by the root.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::narrow {

inline constexpr int kMaxTokens = 8;  // The short side of a tensor-core tile.

// The residual stream as the next block will read it.
struct StreamUpdate {
  PerToken<float> residual;  // Without it, the stream starts at zero and only its weighted form is kept.
  int hidden = 0;
  const float* norm_weight = nullptr;
  PerToken<bf16> weighted;
  // One for each token, zero on entry. The order of the additions varies, but fp64 leaves no trace of it in fp32.
  double* squares = nullptr;
};

// One matrix of a stack, and the tokens that it multiplies.
struct alignas(4) Group {
  uint16_t matrix;
  uint16_t tokens;  // A bit for each.
};

// What one of a token's picks adds to the stream.
struct Term {
  static constexpr int kNothing = -1;  // In place of the group, if the expert is absent.

  int group;
  float weight;
};

struct Routing {
  static constexpr int kMaxGroups = kMaxTokens * kMaxActiveExperts;

  Group groups[kMaxGroups];  // The routed ones, and then some without a token.
  Term terms[kMaxTokens][kMaxActiveExperts + 1];
  float input_factors[(1 + kMaxGroups) * kMaxTokens];  // Only where the weights scale the experts' inputs.
};

// The groups of one product. Group g's results go to rows g * kMaxTokens + token.
struct Groups {
  TokenCount tokens;
  int common_count = 1;   // Whether the first group takes every live token: a dense matrix, or the shared expert.
  int common_matrix = 0;  // That group's matrix.
  const Routing* routing = nullptr;  // The groups that follow it.
  int max_routed = 0;
  int routed_blocks = 0;  // How many of them get blocks of their own.
  // Whether the kernel just before writes a routing. The next kernel then starts only once that can be read.
  bool just_routed = false;
};

struct Input {
  PerToken<const bf16> values;
  bool per_group = false;  // Whether the rows are laid out as a product's results are.
  // For the residual stream, whose norm the product completes.
  const double* squares = nullptr;
  float epsilon = 0;
  const float* factors = nullptr;  // Optional: one for each row of the results, by which its input is multiplied.
};

struct Product {
  Matrix matrix;
  Input input;
  Groups groups;
};

void multiply(const Product& product, PerToken<bf16> out, cudaStream_t stream);
void multiply(const Product& product, PerToken<float> out, cudaStream_t stream);

// For an Mlp's gate_up: out = activation(gate, up), `width` values of it.
void multiply_gated(const Product& product, int width, GateActivation activation, PerToken<bf16> out,
                    cudaStream_t stream);

void multiply_into_stream(const Product& product, const StreamUpdate& update, cudaStream_t stream);

// Prepares a stream that other kernels wrote for its first block. Also zeroes the sums of `later_updates` more updates,
// which follow update.squares at steps of kMaxTokens.
void open_stream(const StreamUpdate& update, int later_updates, TokenCount tokens, cudaStream_t stream);

// How many routed groups this many tokens can make.
HEADRACE_PORTABLE int max_routed_groups(const ExpertWeights& experts, int tokens) {
  return tokens * experts.active < experts.held() ? tokens * experts.active : experts.held();
}

// How many they are likely to make. Where most experts are absent that is far fewer, and a block that finds no group
// still takes its time.
inline int likely_routed_groups(const ExpertWeights& experts, int tokens) {
  const int held_picks = ceil_div(tokens * experts.active * experts.held(), experts.routed);
  return std::min(held_picks + 1, max_routed_groups(experts, tokens));
}

// Picks each live token's experts, and makes one group of each expert that was picked.
void route(const ExpertWeights& experts, PerToken<const float> logits, TokenCount tokens, Routing* routing,
           int* distinct_experts, cudaStream_t stream);

// Adds each token's terms to the stream, in the order of its picks. `routing` must be complete when the kernel starts.
void combine(const Routing* routing, int picks, PerToken<const float> results, const StreamUpdate& update,
             TokenCount tokens, cudaStream_t stream);

}  // namespace headrace::cuda::narrow
