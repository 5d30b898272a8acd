#pragma once

#include <span>
#include <vector>

#include "backend/cpu/layers/layer.h"
#include "backend/cpu/layers/routed_experts.h"

namespace headrace::cpu {

// Takes a group's tokens to the routed experts of all groups, and their results back.
class PeerTokens {
 public:
  PeerTokens(const Experts& block, LayerSetup& setup);

  // As `experts.add_token_major`, but the sum is of what this rank and its peers hold.
  void add(RoutedExperts& experts, const Pass& pass, Rows in, std::span<const Pick> picks, Rows sum,
           Executor& executor);

 private:
  std::span<const Pick> dispatch(const Pass& pass, Rows in, std::span<const Pick> picks, Executor& executor);

  // A token travels as its input, and then its picks.
  int parcel_floats() const { return width_ + active_ * static_cast<int>(sizeof(Pick) / sizeof(float)); }
  Rows parcels(Buffer buffer, const Executor& executor) const { return {executor.rows(buffer).data, parcel_floats()}; }

  int width_, active_, groups_;
  Buffer own_, all_, sums_;
  std::vector<Pick> all_picks_;
};

}  // namespace headrace::cpu
