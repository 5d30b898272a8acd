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

// Fills the lists, whose sizes are zero on entry, and each pick's weight.
void route(const ExpertWeights& experts, PerToken<const float> logits, const ExpertLists& lists, float* pick_weights,
           int* distinct_experts, const Context& context);

// residual += the weighted sum of a token's rows of `outputs`, in the order of its picks. Then normalises it.
void combine(PerToken<const bf16> outputs, const float* pick_weights, int picks, const Stream& stream,
             const NormOutputs& normalized, const Context& context);

}  // namespace headrace::cuda::wide
