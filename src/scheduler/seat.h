// All that a running sequence holds in the back end: a lane, a state slot, KV pages and chunk pages.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "blocks/cache_layout.h"
#include "core/ids.h"
#include "scheduler/page_arena.h"

namespace headrace {

class Seat;

// The lanes and pages that seats are made of. It must outlive them.
class SeatPool {
 public:
  SeatPool(int lanes, int pages, CacheLayout layout);

  // A seat that goes on from `caches`, which hold `position` tokens and may be shared, with room for `length` in all.
  // A lane must be free, and the pages available.
  std::shared_ptr<Seat> take(Caches caches, int position, int length);

  const CacheLayout& layout() const { return layout_; }
  PageArena& arena() { return arena_; }
  const PageArena& arena() const { return arena_; }
  bool has_free_lane() const { return !free_lanes_.empty(); }
  bool all_free() const { return arena_.used_pages() == 0 && static_cast<int>(free_lanes_.size()) == lanes_; }

 private:
  friend class Seat;

  int lanes_;
  CacheLayout layout_;
  PageArena arena_;
  std::vector<Lane> free_lanes_;
};

// Shared by a sequence and the steps in flight that use it, so that its lane is not handed on before they have landed.
class Seat {
 public:
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  ~Seat();

  // Lets go of the chunk pages if `position`, where the next row starts, is in a later chunk than they are for.
  void move_to(int position);

  // Grows to run `count` tokens from `position` on, as far as pages are available, and says whether it now can.
  bool make_room(int position, int count);

  // Lets go of the pages that it does not need for that.
  void shrink(int position, int count);

  // How many of `count` tokens from `position` on one row can run.
  int row_length(int position, int count) const;

  // The chunk pages that hold the tokens before `position`, which is in the present chunk or at its end.
  std::span<const Page> chunk_pages_before(int position) const;

  int drafter_reach() const { return pool_.layout_.drafter_reach; }
  Lane lane() const { return lane_; }
  std::span<const Page> state() const { return caches_.state.pages(); }
  PageList& kv() { return caches_.kv; }
  std::span<const Page> kv_pages() const { return caches_.kv.pages(); }
  std::span<const Page> chunk_pages() const { return caches_.chunk.pages(); }

 private:
  friend class SeatPool;
  Seat(SeatPool& pool, Caches caches, int position);

  int chunk_of(int position) const;

  SeatPool& pool_;
  Lane lane_;
  Caches caches_;
  int chunk_;  // The one that the chunk pages are for.
};

}  // namespace headrace
