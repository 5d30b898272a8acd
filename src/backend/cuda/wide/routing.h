// From router logits to each expert's list of tokens, and from the experts' outputs back to the residual stream.
//
// A token's i-th pick is row token * picks + i of every array between the two. Nothing is moved into the experts'
// order: the products gather and scatter through the lists. The order within a list varies between runs, but no row's
// result depends on its place.
#pragma once

#include "backend/cuda/wide/activations.h"

namespace headrace::cuda::wide {

struct ExpertLists {
  Counter* sizes = nullptr;  // [experts]
  int* rows = nullptr;       // [experts][capacity]
  int64_t capacity = 0;
};

inline constexpr int kMaxLogitParts = 8;

// Each token has `count` consecutive rows, which add up to its logits.
struct Logits {
  PerToken<float> parts;
  int count = 1;
};

// What route() makes of each token.
struct Picks {
  ExpertLists lists;                // Their sizes are zero on entry.
  float* weights = nullptr;         // Of each row's output; 0 if the expert is absent, and then nothing writes the row.
  float* input_factors = nullptr;   // Of each row's input, if the experts scale that.
  float* shared_weights = nullptr;  // For each token, if the shared expert is separate.
};

void route(const ExpertWeights& experts, const Logits& logits, const Picks& picks, int* distinct_experts,
           const Context& context);

// Lists and encodes the batches' rows, and sets `cleared` to zero.
void list_batches(const Mlp& mlps, const ExpertBatches& batches, const ExpertLists& lists, const Encodings& encoded,
                  std::span<Counter> cleared, const Context& context);

// `count` consecutive rows and weights for each token. Rows of weight 0 are not read.
struct Terms {
  PerToken<const bf16> rows;
  const float* weights = nullptr;  // Written before the last product that leads an Overlap.
  int count = 0;
};

struct Combination {
  Terms picked;
  Terms shared;
  bool overwrites = false;  // Or else adds to the stream. If so, only the normalised sum is defined.
};

// residual += the weighted sum of a token's terms, in their order. Then normalises it.
void combine(const Combination& combination, const Stream& stream, const Encodings& normalized, const Context& context);

}  // namespace headrace::cuda::wide
