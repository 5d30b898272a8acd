#include "blocks/cache_layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "blocks/footprint.h"
#include "blocks/inventory.h"
#include "core/error.h"

namespace headrace {
namespace {

constexpr int64_t kPageAlignment = 1024;

// The multiple of kPageTokenMultiple for which the emptier of this page and one of `other_bytes` is fullest.
int tokens_to_match(int64_t other_bytes, int64_t token_bytes) {
  const auto fill = [&](int64_t tokens) {
    const int64_t bytes = tokens * token_bytes;
    return static_cast<double>(std::min(bytes, other_bytes)) / static_cast<double>(std::max(bytes, other_bytes));
  };
  const int64_t above = round_up<int64_t>(ceil_div(other_bytes, token_bytes), kPageTokenMultiple);
  const int64_t below = above - kPageTokenMultiple;
  return static_cast<int>(fill(below) >= fill(above) ? below : above);
}

// 0 if the block has no chunks.
int chunk_of(const Block& block) {
  const auto* attention = std::get_if<GroupedAttention>(&block);
  return attention == nullptr ? 0 : attention->chunk;
}

int common_chunk(const Model& model) {
  int common = 0;
  for (const Block& block : model.blocks) {
    const int chunk = chunk_of(block);
    if (chunk == 0) continue;
    if (common != 0 && common != chunk) {
      throw SetupError(fmt::format("Attention chunks must have one size, not both {} and {}.", common, chunk));
    }
    common = chunk;
  }
  return common;
}

}  // namespace

CacheLayout lay_out_cache(const Model& model) {
  CacheLayout layout;
  int64_t token_bytes = 0;
  int64_t chunk_token_bytes = 0;
  int64_t state_page_bytes = 0;
  for (const Block& block : model.blocks) {
    (chunk_of(block) > 0 ? chunk_token_bytes : token_bytes) += kv_bytes(block, model.dtype);
    if (const int64_t bytes = state_bytes(block, model.dtype); bytes > 0) {
      state_page_bytes = std::max(state_page_bytes, bytes);
      ++layout.state_pages;
    }
  }

  std::vector<int64_t> drafter_bytes;
  if (model.drafter) {
    for (const AttentionBlock* block : attention_blocks(*model.drafter)) {
      token_bytes += drafter_bytes.emplace_back(kv_bytes(*block, model.dtype));
    }
    layout.drafter_reach = model.drafter->reach();
  }

  const int64_t least_bytes = std::max(state_page_bytes, kPageTokenMultiple * std::max(token_bytes, chunk_token_bytes));
  // KV pages that no block uses stay empty, so let one last a whole sequence.
  layout.page_tokens = token_bytes > 0 ? tokens_to_match(least_bytes, token_bytes)
                                       : round_up(std::max(model.max_positions, 1), kPageTokenMultiple);
  const int chunk = common_chunk(model);
  const int chunk_page_tokens = chunk > 0 ? tokens_to_match(least_bytes, chunk_token_bytes) : 0;
  if (chunk > 0) layout.chunks = {.tokens = chunk, .page_tokens = chunk_page_tokens};

  int64_t kv_page_bytes = 0;
  int64_t chunk_page_bytes = 0;
  for (const Block& block : model.blocks) {
    const int64_t bytes = kv_bytes(block, model.dtype);
    if (bytes == 0) continue;
    const bool is_chunked = chunk_of(block) > 0;
    int64_t& filled = is_chunked ? chunk_page_bytes : kv_page_bytes;
    layout.kv_offsets.push_back(filled);
    filled += (is_chunked ? chunk_page_tokens : layout.page_tokens) * bytes;
  }
  for (const int64_t bytes : drafter_bytes) {
    layout.kv_offsets.push_back(kv_page_bytes);
    kv_page_bytes += layout.page_tokens * bytes;
  }
  layout.page_bytes =
      round_up(std::max({kv_page_bytes, chunk_page_bytes, state_page_bytes, int64_t{1}}), kPageAlignment);
  return layout;
}

}  // namespace headrace
