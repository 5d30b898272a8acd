// Every weight of a block or a model, for code that treats them all alike.
#pragma once

#include <cstdint>
#include <vector>

#include "blocks/model.h"

namespace headrace {

using WeightList = std::vector<const Weight*>;

WeightList weights_of(const GatedMlp& mlp);
WeightList weights_of(const Block& block);

// Including those that it shares with its target.
WeightList weights_of(const Drafter& drafter);

// A tied head is the embedding's table, and is listed once. So is a weight that the drafter shares.
WeightList weights_of(const Model& model);

// In the order of their caches.
std::vector<const AttentionBlock*> attention_blocks(const Drafter& drafter);

// The size of a weight in its format, with its scales and without any padding.
int64_t resident_bytes(const Weight& weight);

}  // namespace headrace
