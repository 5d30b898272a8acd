// A prompt's caches on their way from one server to another. They hold all of its tokens but the last, which the
// importing side runs itself: that gives it the logits and the drafter's features, and runs no token twice.
#pragma once

#include <compare>
#include <vector>

#include "core/ids.h"

namespace headrace {

struct HandoverId {
  SequenceId sequence{};
  int seating = 0;  // 0 for an export. An import starts over in other pages whenever its sequence gets a seat.

  bool is_export() const { return seating == 0; }
  auto operator<=>(const HandoverId&) const = default;
};

// Until it is closed, an export's pages keep their tokens, and no step touches an import's. An import also closes when
// its sequence is cancelled or preempted.
struct Handover {
  HandoverId id;
  int position = 0;        // How many tokens the caches hold.
  int known_kv_pages = 0;  // The first of an import's come from its own prefix cache, and must not be written.
  std::vector<Page> state, kv, chunk;
};

}  // namespace headrace
