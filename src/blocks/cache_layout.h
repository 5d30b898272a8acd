// How a model's caches divide into the arena's pages.
//
// All pages have one size, so the arena never fragments. A KV page holds `page_tokens` consecutive tokens of every
// attention block that sees the whole sequence, and a chunk page does the same for those that see only their chunk. A
// state page holds one delta-rule block's state, and a sequence's state slot is one such page for each of those blocks.
// The numbers of tokens are chosen so that all kinds nearly fill a page.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "blocks/model.h"

namespace headrace {

// `page_tokens` is a multiple of this, so that an attention kernel's tile never crosses a page.
inline constexpr int kPageTokenMultiple = 64;

// A chunk is cached like a sequence of its own, from the start of a page, and is of no use once it is complete.
struct ChunkLayout {
  int tokens = 0;  // In a chunk.
  int page_tokens = 0;

  // How many tokens of its chunk come before `position`, and how many from it on.
  int offset_of(int position) const { return position % tokens; }
  int room_at(int position) const { return tokens - offset_of(position); }

  // The most chunk pages that a sequence needs at once while it runs `count` tokens from `position` on.
  int pages_for(int position, int64_t count) const {
    return static_cast<int>(ceil_div<int64_t>(std::min<int64_t>(offset_of(position) + count, tokens), page_tokens));
  }
};

struct CacheLayout {
  int64_t page_bytes = 0;  // A multiple of 1,024.
  int page_tokens = 0;
  int state_pages = 0;                // Pages in a state slot. The n-th delta-rule block uses the slot's n-th page.
  std::optional<ChunkLayout> chunks;  // If any block is chunked.

  // For the n-th attention block, the byte offset in its kind of page of that page's tokens * cached_values() values.
  // Their order is the back end's own. The drafter's blocks follow the target's.
  std::vector<int64_t> kv_offsets;
  int drafter_reach = 0;  // Drafter::reach(), if there is one.

  // The most pages that a sequence holds on its way to this many tokens.
  int64_t pages_for(int64_t tokens) const {
    return state_pages + ceil_div<int64_t>(tokens, page_tokens) + (chunks ? chunks->pages_for(0, tokens) : 0);
  }

  // The longest sequence that this many pages hold.
  int64_t tokens_in(int64_t pages) const {
    int64_t fits = 0;
    for (int64_t too_long = pages * page_tokens + 1; too_long - fits > 1;) {
      const int64_t middle = std::midpoint(fits, too_long);
      (pages_for(middle) <= pages ? fits : too_long) = middle;
    }
    return fits;
  }
};

// Throws a SetupError if blocks have chunks of different sizes.
CacheLayout lay_out_cache(const Model& model);

}  // namespace headrace
