// How the rows' contexts are divided among blocks, and how their results are merged.
//
// A row's queries that share keys, of all its tokens, fill tiles of 64. Where rows have several such tiles, blocks work
// in teams: each member takes one tile, and all go through the same keys at once, so that only one of them reaches past
// the L2 cache. A strand is the keys that a team's tiles see. All strands are laid end to end, and each team takes an
// equal share of that line, whatever the rows' lengths are. If there are teams to spare, strands are padded to whole
// shares, so that no team changes strands. The blocks derive all this from the rows, so a graph needs no plan.
//
// The first part of a strand leaves each query's result under the query's own number. Any other part is the first that
// its block works on, and its results are the block's.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/attention/batch.h"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda::attention {

// The results of one query. Except for the first, number i is at `origin + i * stride`.
struct alignas(8) Parts {
  int origin;
  int16_t stride;
  int16_t count;
};

struct Split {
  static constexpr int kTileQueries = 64;

  int kv_heads = 0;
  int group = 0;       // Query heads that share their keys.
  int value_size = 0;  // A power of two.
  int tokens = 0;
  int blocks = 0;
  TokenSpan* span = nullptr;  // Set by the kernel that appends the tokens.
  Parts* parts = nullptr;     // [queries()]. That kernel leaves none to dead tokens, up to checked_tokens().
  bf16* values = nullptr;     // [result][value_size], in the order of Flash::piece
  float* log_sums = nullptr;  // [result]

  static Split carve(Carver& carver, int heads, int kv_heads, int value_size, int tokens, int blocks) {
    Split split{kv_heads, heads / kv_heads, value_size, tokens, blocks};
    const int64_t results = split.block_result(blocks);
    split.span = carver.take<TokenSpan>(1);
    split.parts = carver.take<Parts>(split.queries());
    split.values = carver.take<bf16>(results * value_size);
    split.log_sums = carver.take<float>(results);
    return split;
  }

  // The merge looks at so many tokens.
  HEADRACE_PORTABLE static int checked_tokens(TokenSpan span, int rows) {
    return span.count > rows ? span.count : rows;
  }

  // Threads number `thread` of `threads` call it together.
  HEADRACE_PORTABLE void mark_dead(int token, int thread, int threads) const {
    for (int head = thread; head < kv_heads * group; head += threads) {
      parts[first_query(head / group, token) + head % group].count = 0;
    }
  }

  // Queries are numbered as [kv_heads][tokens][group].
  HEADRACE_PORTABLE int first_query(int kv_head, int token) const { return (kv_head * tokens + token) * group; }
  HEADRACE_PORTABLE int queries() const { return first_query(kv_heads, 0); }
  HEADRACE_PORTABLE int query_tiles(int row_tokens) const { return ceil_div(row_tokens * group, kTileQueries); }
  HEADRACE_PORTABLE int block_result(int block) const { return queries() + block * kTileQueries; }
};

// Where merged tokens go, as [heads][value_size].
struct Merged {
  PerToken<bf16> out;
  PerToken<const bf16> gates;   // If it has data, its sigmoid multiplies the result.
  bool starts_at_span = false;  // Otherwise the arrays start at the step's first token.
};

// Merges the parts of each live token, in a fixed order.
void merge_parts(const Split& split, const Batch& batch, const Merged& to, cudaStream_t stream);

}  // namespace headrace::cuda::attention
