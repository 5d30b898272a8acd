// Attention over paged keys and values.
//
// A block's part of a page is a series of tiles of kTileTokens tokens, each kept as panels: for each head its keys,
// with tokens as outputs, and then its values, with tokens as inputs. Both products are thus matrix kernels.
#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/kernels/types.h"
#include "core/dtype.h"
#include "core/ids.h"

namespace headrace::cpu {

inline constexpr int kTileTokens = kPanelWidth;

// Values narrower than a panel are read a whole panel at a time, so the arena needs this much room after its last page.
inline constexpr int kArenaSlackBytes = 4 * kPanelWidth;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int key_size = 0;             // Even, and at most Workspace::kDepth.
  int value_size = 0;           // At most Workspace::kMaxHeadSize.
  bool values_in_keys = false;  // The values are the first channels of the keys, and take no room of their own.
  float scale = 0;
};

// One sequence's cache in one block.
struct KvCache {
  AttentionShape shape;
  DType dtype{};
  std::byte* base = nullptr;  // The block's part of page 0.
  int64_t page_bytes = 0;
  int page_tokens = 0;
  std::span<const Page> pages;
};

// Caches the `tokens` tokens from `position` on, which lie in one tile. A row holds its heads one after another.
void append(const KvCache& cache, int position, int tokens, Rows keys, Rows values);

// Which cached tokens a query sees.
struct Sight {
  bool causal = true;  // Otherwise it also sees the later tokens of its call.
  int window = 0;      // If not 0, it sees only positions that differ from its own by less.
};

// Some of the queries that share a KV head. They are numbered token by token, and within a token head by head.
struct Queries {
  int kv_head = 0;
  int first = 0;
  int count = 0;     // At most Workspace::kRows.
  int position = 0;  // Of token 0.
  int tokens = 0;
  Sight sight;
  Rows in;   // [token][heads][key_size]
  Rows out;  // [token][heads][value_size]
};

void attend(const KvCache& cache, const Queries& queries, Workspace& workspace);

}  // namespace headrace::cpu
