#pragma once

#include <algorithm>

#include "blocks/model.h"

namespace headrace::cuda {

// With whom a rank shares the work of a pass. blocks/shard.h says how.
struct Sharing {
  int members = 1;  // Of its group.
  int groups = 1;   // Whose tokens its routed experts serve.

  static Sharing of(const Model& model) {
    const bool spans_groups = std::ranges::any_of(model.blocks, [](const Block& block) {
      return std::holds_alternative<Experts>(block) && std::get<Experts>(block).spans_groups;
    });
    return {model.place.layout.tensor, spans_groups ? model.place.layout.data : 1};
  }

  bool exists() const { return members > 1 || groups > 1; }
};

}  // namespace headrace::cuda
