#include "ops/ring.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "ops/argument.h"

namespace headrace::ops {
namespace {

using delta_rule::kRingTokens;
using delta_rule::Record;
using delta_rule::Ring;

bool is_neutral(const Record& record) {
  const Record& neutral = neutral_ring().records[0];
  return std::ranges::equal(record.decay, neutral.decay) && std::ranges::equal(record.correction, neutral.correction);
}

bool fits(int64_t position, const Ring& ring) {
  const int64_t pending = position - ring.position;
  return pending >= 0 && (pending <= kRingTokens || std::ranges::all_of(ring.records, is_neutral));
}

}  // namespace

const Ring& neutral_ring() {
  static constexpr Ring kNeutral = [] {
    Ring ring{};
    for (Record& record : ring.records) std::ranges::fill(record.decay, 1.0F);
    return ring;
  }();
  return kNeutral;
}

void check_positions(const delta_rule::Operation& operation) {
  const delta_rule::Batch& batch = operation.batch;
  for (int index = 0; index < batch.rows; ++index) {
    const delta_rule::Row row = batch.row(operation.pool, index);
    if (!row.live) continue;
    const int64_t position = batch.positions[index];
    if (const int most = INT_MAX - row.token_count; position < 0 || position > most) {
      refuse("positions", fmt::format("must be 0 to {}, got {} in row {}", most, position, index));
    }
    if (row.from && !fits(position, *row.from.rings)) {
      const int64_t checkpoint = row.from.rings->position;
      refuse("positions", fmt::format("row {} is at {}, outside its slot's ring of {} to {}; reset the ring of a slot "
                                      "that is given a new state",
                                      index, position, checkpoint, checkpoint + kRingTokens));
    }
  }
}

}  // namespace headrace::ops
