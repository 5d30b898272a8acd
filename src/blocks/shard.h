// The model that one rank runs. It is an ordinary Model with fewer heads, narrower MLPs and Model::place set. All ranks
// get the same shapes, formats and cache layout, but for the number of routed experts that they hold.
//
// The members of a group hold the same residual stream, bit for bit. The embedding and all else that only reads the
// stream is whole on each: norms, routers, low-rank inputs, mixes, and a drafter's features, join and small heads.
// A back end adds these collectives, and skips any whose scope is one rank:
//
//   any block    Its output is a partial sum, which is summed over the group before it joins the stream.
//   Experts      The shared expert is split over the group, and sees the group's tokens. With `spans_groups`, the
//                routed ones are spread over all ranks: the peers gather their tokens, each rank runs what it holds on
//                all of them, and a reduce-scatter over the peers returns each group's part of m. With a latent, the
//                group sums m before its norm, and the shared expert's output in the same collective; latent.up is
//                whole.
//   Logits       A member has head.rows consecutive rows of the head. The group gathers the logits and drops those from
//                head.whole_rows() on, and each member draws the same token by itself.
//
// A drafter is split in the same way, but only over its group, so groups may draft differently.
#pragma once

#include <cstdint>
#include <vector>

#include "blocks/model.h"

namespace headrace {

// Reads no weight. Widths and the vocabulary are padded with zeros where they do not divide. Throws a SetupError that
// names layouts that work if the heads do not, or if there are more ranks than experts to split.
Model shard(const Model& model, const RankPlace& place);

struct HeadRange {
  int first = 0;
  int count = 0;
};

// Where the members of a group outnumber the heads, several in a row hold the same one.
inline HeadRange held_heads(int heads, int tensor, int member) {
  return {.first = member * heads / tensor, .count = heads > tensor ? heads / tensor : 1};
}

// What a block caches in the whole model. Of either kind of head, a rank has its held_heads() in their order.
struct BlockCache {
  enum class Kind : uint8_t { kState, kLatent, kGrouped };

  Kind kind{};
  int index = 0;         // A state's page in the slot, or else the block's entry in CacheLayout::kv_offsets.
  int heads = 0;         // Of a state and its ring, and of values. A latent counts as one head, so it is replicated.
  int key_heads = 0;     // Fewer only in a state, for the queries and keys in its window.
  int head_size = 0;     // For a latent, all that a token caches.
  bool chunked = false;  // It lies in chunk pages.
};

// The same for a model and all of its shards. The drafter's follow the target's.
std::vector<BlockCache> block_caches(const Model& model);

}  // namespace headrace
