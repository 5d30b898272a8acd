// The least work that a step can take, from which benchmarks derive the hardware's limit. Of a drafter's work, only
// the caching of each token counts, since drafting is optional.
#pragma once

#include <cstdint>

#include "blocks/model.h"

namespace headrace {

// The bytes that one decoding step must move: every weight once, but of the routed experts only `distinct_experts` in
// each block and of the embedding nothing; each stream's KV; and each stream's state, read and written.
double decode_bytes(const Model& model, int streams, int context, double distinct_experts);

// The arithmetic of one prompt, by the type in which its products can run.
struct PrefillFlops {
  double bf16 = 0;
  double fp8 = 0;
};

PrefillFlops prefill_flops(const Model& model, int tokens);

// What a shard must exchange in fp32, without its drafter, if each group runs `tokens` tokens and draws after `draws`.
Traffic needed_traffic(const Model& model, int tokens, int draws);

// The context at which attention makes a prompt's token twice as much arithmetic as its first, or 0 if it never does.
int doubling_context(const Model& model);

int count_expert_blocks(const Model& model);

// How many of a block's routed experts `tokens` tokens reach under uniform routing; 0 for a dense model.
double expected_distinct_experts(const Model& model, int tokens);

}  // namespace headrace
