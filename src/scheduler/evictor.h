// Decides what leaves the arena for host memory, and what leaves the cache for good.
//
// The policy is GreedyDual-Size (Cao and Irani, 1997). A checkpoint is worth the clock at its last use, plus the work
// that it saves for each page that it takes, and the clock moves up to the worth of whatever is evicted. The work is
// that since the checkpoint before it, so those in the middle of a conversation go early, and the last one left is
// worth the whole. A block follows its last child.
#pragma once

#include <cstdint>

#include "blocks/cache_layout.h"
#include "scheduler/page_arena.h"
#include "scheduler/prefix_node.h"

namespace headrace {

// Whether a later prompt is expected to branch at a checkpoint, or merely could.
enum class Reuse : uint8_t { kLikely, kPossible };

class Evictor {
 public:
  Evictor(PageArena& arena, int spill_pages, const CacheLayout& layout);
  Evictor(const Evictor&) = delete;
  Evictor& operator=(const Evictor&) = delete;

  // A pinned node stays where it is. Its parent must be pinned too, and its pages in use if they are in the arena.
  void pin(PrefixNode& node);
  void unpin(PrefixNode& node);

  // Notes the use of a pinned node.
  void touch(PrefixNode& node, Reuse reuse);

  // Gives these pages of the arena to a pinned node that is new or spilled.
  void house(PrefixNode& node, std::span<const Page> pages);

  // Copies a pinned node back into the arena, and returns its pages in use.
  PageList restore(PrefixNode& node);

  // Drops every node that is not pinned.
  void clear();

  int spilled_pages() const { return host_.cached_pages(); }

 private:
  void evict_one();
  PrefixNode& least_worth(PrefixNode::Queue& queue);
  double value_of(const PrefixNode& checkpoint) const;
  double saving_of(const PrefixNode& checkpoint) const;
  bool is_worth_spilling(const PrefixNode& node) const;
  bool make_host_room(int pages);
  void spill(PrefixNode& node);
  void drop(PrefixNode& node);
  void file(PrefixNode& node);
  Page spill_page(Page host_page) const;

  PageArena& arena_;
  PageArena host_;
  const CacheLayout& layout_;
  PrefixNode::Queue resident_;  // The nodes that can leave the arena,
  PrefixNode::Queue spilled_;   // and those that can leave host memory.
  double clock_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace headrace
