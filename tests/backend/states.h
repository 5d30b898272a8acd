// Reads recurrent state out of a back end's pages, as delta_rule/page.h lays it down.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace headrace::testing {

struct BlockState {
  std::vector<float> matrices;  // Of all heads, with the ring's records replayed.
  std::vector<float> window;    // The inputs that the next token's convolution reads, oldest first.
};

using States = std::vector<BlockState>;  // One for each delta-rule block.

// What a slot holds for a sequence that stands at `position`. It fails the test if a ring does not reach there.
States read_states(Backend& backend, const Model& model, std::span<const Page> slot, int position);

// The pages' bytes, one after another.
std::vector<std::byte> read_pages(Backend& backend, std::span<const Page> pages);

// In the Euclidean norm.
double relative_error(std::span<const float> actual, std::span<const float> expected);

}  // namespace headrace::testing
