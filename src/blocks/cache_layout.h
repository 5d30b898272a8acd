// How a model's caches divide into the arena's pages.
//
// All pages have one size, so the arena never fragments. A KV page holds `page_tokens` consecutive tokens of every
// attention block. A state page holds one delta-rule block's state, and a sequence's state slot is one such page for
// each of those blocks. `page_tokens` is chosen so that both kinds nearly fill a page.
#pragma once

#include <cstdint>
#include <vector>

#include "blocks/model.h"

namespace headrace {

// `page_tokens` is a multiple of this, so that an attention kernel's tile never crosses a page.
inline constexpr int kPageTokenMultiple = 64;

struct CacheLayout {
  int64_t page_bytes = 0;  // A multiple of 1,024.
  int page_tokens = 0;
  int state_pages = 0;  // Pages in a state slot. The n-th delta-rule block uses the slot's n-th page.

  // For the n-th attention block, the byte offset in a KV page of its page_tokens * cached_values() values. Their
  // order is the back end's own.
  std::vector<int64_t> kv_offsets;

  // The pages that a sequence of this many tokens holds.
  int64_t pages_for(int64_t tokens) const { return state_pages + ceil_div<int64_t>(tokens, page_tokens); }
};

CacheLayout lay_out_cache(const Model& model);

}  // namespace headrace
