#pragma once

#include <algorithm>
#include <utility>

#include "backend/collectives.h"
#include "backend/cpu/kernels/types.h"

namespace headrace::cpu {

// A rank's collectives over rows of activations, which it counts. The arrays of a call have one stride, and travel with
// the padding of their rows.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const RankPlace& place, Collectives* collectives) : place_(place), collectives_(collectives) {}

  const RankPlace& place() const { return place_; }

  // Over the group.
  void sum(Rows rows, int count) {
    if (place_.layout.tensor == 1 || count == 0) return;
    collectives_->all_reduce(Scope::kGroup, counted(span_of(rows, count)));
  }

  // Lets each member of the group add its part to `stream`, which they all hold, and leaves them all with the total.
  template <typename AddPart>
  void add_parts(Rows stream, int count, const AddPart& add_part) {
    if (place_.member() > 0) std::ranges::fill(span_of(stream, count), 0.0F);
    add_part();
    sum(stream, count);
  }

  // In these two, `all` has `count` rows for each rank of the scope, which has several.
  void gather(Scope scope, Rows own, Rows all, int count) {
    if (count == 0) return;
    collectives_->all_gather(scope, std::as_bytes(span_of(own, count)),
                             std::as_writable_bytes(counted(span_of(all, count * place_.size(scope)))));
  }
  void scatter_sums(Scope scope, Rows all, Rows own, int count) {
    if (count == 0) return;
    collectives_->reduce_scatter(scope, counted(span_of(all, count * place_.size(scope))), span_of(own, count));
  }

  // Since the last call.
  Traffic take_traffic() { return std::exchange(traffic_, {}); }

 private:
  static std::span<float> span_of(Rows rows, int count) { return {rows[0], rows[count]}; }

  std::span<float> counted(std::span<float> values) {
    traffic_.add(static_cast<int64_t>(values.size_bytes()));
    return values;
  }

  RankPlace place_;
  Collectives* collectives_ = nullptr;
  Traffic traffic_;
};

}  // namespace headrace::cpu
