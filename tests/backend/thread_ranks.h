// Ranks as threads of one process.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backend/collectives.h"

namespace headrace::testing {

struct CollectiveCall {
  enum class Kind : uint8_t { kAllReduce, kAllGather, kReduceScatter };

  Kind kind{};
  Scope scope{};
  int64_t bytes = 0;  // Of the whole array.

  bool operator==(const CollectiveCall&) const = default;
};

using Trace = std::vector<CollectiveCall>;

// Runs `body` on all ranks at once, and returns what each called. Ranks that meet with different calls throw, and so
// does one that waits for a rank that has ended. The first exception is passed on.
std::vector<Trace> run_ranks(const RankLayout& layout, const std::function<void(RankPlace, Collectives&)>& body);

}  // namespace headrace::testing
