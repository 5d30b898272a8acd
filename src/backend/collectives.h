// Collectives over host memory. The CPU back end runs its steps through them, and any back end its start-up.
#pragma once

#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "blocks/rank_layout.h"

namespace headrace {

// All ranks of a scope make the same calls, with the same sizes and in the same order, each from one thread at a time.
// A call waits for its result, and throws if it cannot have it. Inputs and outputs do not overlap.
class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  // Replaces the values by their sums, which have the same bits on every rank.
  virtual void all_reduce(Scope scope, std::span<float> values) = 0;

  // `all` gets each rank's `own`, in the ranks' order.
  virtual void all_gather(Scope scope, std::span<const std::byte> own, std::span<std::byte> all) = 0;

  // The n-th rank's `own` gets the sums of the n-th part of every rank's `all`.
  virtual void reduce_scatter(Scope scope, std::span<const float> all, std::span<float> own) = 0;
};

// Each rank's value, in the ranks' order.
template <typename T>
  requires std::is_trivially_copyable_v<T>
std::vector<T> gather_values(Collectives& collectives, const RankPlace& place, Scope scope, const T& own) {
  std::vector<T> all(place.size(scope));
  collectives.all_gather(scope, std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

}  // namespace headrace
