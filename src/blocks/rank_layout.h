// How a model is spread over ranks.
//
// A group is `tensor` ranks that run the same rows, each with its share of the heads and widths. There are `data`
// groups, with rows and caches of their own, which meet only in the routed experts.
#pragma once

#include <cstdint>

namespace headrace {

struct RankLayout {
  int tensor = 1;
  int data = 1;
  bool split_experts = false;  // A rank holds some routed experts whole, in place of a part of each one's width.

  int ranks() const { return tensor * data; }
  bool operator==(const RankLayout&) const = default;
};

// The ranks that take part in a collective, in the order of their numbers.
enum class Scope : uint8_t {
  kGroup,
  kPeers,  // The same member of every group.
  kAll,
};

struct RankPlace {
  RankLayout layout;
  int rank = 0;

  int group() const { return rank / layout.tensor; }
  int member() const { return rank % layout.tensor; }  // Of its group.

  int size(Scope scope) const {
    return scope == Scope::kGroup ? layout.tensor : scope == Scope::kPeers ? layout.data : layout.ranks();
  }
  int index(Scope scope) const { return scope == Scope::kGroup ? member() : scope == Scope::kPeers ? group() : rank; }
};

// What a rank exchanges. A collective counts with the size of its whole array: what is summed, or what is gathered.
struct Traffic {
  int64_t collectives = 0;
  int64_t bytes = 0;

  void add(int64_t array_bytes) {
    ++collectives;
    bytes += array_bytes;
  }
  bool operator==(const Traffic&) const = default;
};

}  // namespace headrace
