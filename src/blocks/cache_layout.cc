#include "blocks/cache_layout.h"

#include <algorithm>

#include "blocks/footprint.h"

namespace headrace {
namespace {

constexpr int64_t kPageAlignment = 1024;

// The multiple of kPageTokenMultiple for which the emptier kind of page is fullest.
int tokens_to_match(int64_t state_page_bytes, int64_t token_bytes) {
  const auto fill = [&](int64_t tokens) {
    const int64_t kv_page_bytes = tokens * token_bytes;
    return static_cast<double>(std::min(kv_page_bytes, state_page_bytes)) /
           static_cast<double>(std::max(kv_page_bytes, state_page_bytes));
  };
  const int64_t above = round_up<int64_t>(ceil_div(state_page_bytes, token_bytes), kPageTokenMultiple);
  const int64_t below = above - kPageTokenMultiple;
  return static_cast<int>(fill(below) >= fill(above) ? below : above);
}

}  // namespace

CacheLayout lay_out_cache(const Model& model) {
  CacheLayout layout;
  int64_t token_bytes = 0;
  int64_t state_page_bytes = 0;
  for (const Block& block : model.blocks) {
    token_bytes += kv_bytes(block, model.dtype);
    if (const int64_t bytes = state_bytes(block, model.dtype); bytes > 0) {
      state_page_bytes = std::max(state_page_bytes, bytes);
      ++layout.state_pages;
    }
  }

  if (layout.state_pages == 0) {
    layout.page_tokens = kPageTokenMultiple;
  } else if (token_bytes == 0) {  // KV pages stay empty, so let one last a whole sequence.
    layout.page_tokens = round_up(std::max(model.max_positions, 1), kPageTokenMultiple);
  } else {
    layout.page_tokens = tokens_to_match(state_page_bytes, token_bytes);
  }

  int64_t kv_page_bytes = 0;
  for (const Block& block : model.blocks) {
    if (const int64_t bytes = kv_bytes(block, model.dtype); bytes > 0) {
      layout.kv_offsets.push_back(kv_page_bytes);
      kv_page_bytes += layout.page_tokens * bytes;
    }
  }
  layout.page_bytes = round_up(std::max({kv_page_bytes, state_page_bytes, int64_t{1}}), kPageAlignment);
  return layout;
}

}  // namespace headrace
