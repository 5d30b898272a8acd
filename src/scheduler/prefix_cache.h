// Keeps the caches of earlier sequences, so that a later one with the same start need not compute it again.
//
// Nothing in it ever changes: a sequence shares full pages, and copies those that it will write. All its pages that no
// sequence uses count as available, so it never keeps one from running.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/sampling.h"
#include "blocks/cache_layout.h"
#include "core/ids.h"
#include "scheduler/evictor.h"
#include "scheduler/page_arena.h"
#include "scheduler/prefix_node.h"

namespace headrace {

// A sequence's tokens, as the cache files them.
struct Prefix {
  std::string_view salt;
  std::span<const Token> tokens;
  std::optional<int> top_logprobs;  // If set, a hit must come with prompt logprobs that have this many alternatives.
  std::span<const ScoredToken> scores;  // Those that the sequence has, from its second token on.
};

// It lasts until the cache next changes.
struct Match {
  int position = 0;                // Where a sequence can go on from.
  int fork = 0;                    // Where it could, if there were a checkpoint.
  int pages_in_use = 0;            // Of those that it would share.
  std::vector<PrefixNode*> nodes;  // The blocks before `position`, and then any node that has the rest.
};

// A root and the blocks below it, which a running sequence shares and keeps in the arena.
class PrefixPath {
 public:
  explicit PrefixPath(Evictor& evictor) : evictor_(&evictor) {}
  PrefixPath(PrefixPath&&) noexcept = default;
  PrefixPath& operator=(PrefixPath&&) = delete;
  ~PrefixPath();

 private:
  friend class PrefixCache;

  void push(PrefixNode& node);
  void pop();

  Evictor* evictor_;
  std::vector<PrefixNode*> nodes_;
};

struct Hit {
  PrefixPath path;
  Caches caches;                    // Shared with the cache.
  std::vector<ScoredToken> scores;  // If they were asked for.
};

class PrefixCache {
 public:
  // Both must outlive it, and it must outlive its paths.
  PrefixCache(PageArena& arena, int spill_pages, const CacheLayout& layout);
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache() { clear(); }

  // A hit of `ignored` tokens or fewer counts as none.
  Match find(const Prefix& prefix, int ignored) const;

  // Brings a match into the arena, which must have room for a sequence of its length.
  Hit claim(const Prefix& prefix, const Match& match);

  // Files the full pages among the first `position` tokens. Where the cache has one already, `kv` gets that instead.
  void add_blocks(PrefixPath& path, const Prefix& prefix, int position, PageList& kv);

  // Files a checkpoint within or just after the path. `pages` are its state and its chunk pages.
  void add_checkpoint(PrefixPath& path, const Prefix& prefix, int position, PageList pages, std::span<const Page> kv,
                      Reuse reuse);

  // Forgets all but the blocks that running sequences use.
  void clear() { evictor_.clear(); }

  // While no sequence runs, checks that each page is either free or in the tree. It walks the tree only as often as
  // takes a constant time for each change.
  void audit();

  int spilled_pages() const { return evictor_.spilled_pages(); }

 private:
  std::span<const Token> page_at(const Prefix& prefix, int position) const;
  PrefixNode::Overlap best_within(const PrefixNode& block, const Prefix& prefix) const;
  PrefixNode& child_of(PrefixNode& parent, std::span<const Token> key);
  PrefixNode& file(PrefixNode& parent, const Prefix& prefix, int position, PrefixNode::Kind kind);
  void share_rest(const PrefixNode& node, int position, Caches& caches) const;

  PageArena& arena_;
  const CacheLayout& layout_;
  Evictor evictor_;
  PrefixNode top_;  // Its children are the roots.
  int64_t changes_until_audit_ = 0;
};

}  // namespace headrace
