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

  // A seat with room for `tokens`, or null. It takes all that it needs or nothing.
  std::shared_ptr<Seat> take(int tokens);

  // Whether a seat for `tokens` fits when nothing else is held.
  bool could_hold(int64_t tokens) const { return layout_.pages_for(tokens) <= arena_.pages(); }

  int used_pages() const { return arena_.used_pages(); }
  bool all_free() const { return used_pages() == 0 && static_cast<int>(free_lanes_.size()) == lanes_; }

 private:
  friend class Seat;

  int lanes_;
  CacheLayout layout_;
  PageArena arena_;
  std::vector<Lane> free_lanes_;
};

// Shared by a sequence and the steps in flight that use it, so nothing is handed on while the device may still write
// it.
class Seat {
 public:
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  ~Seat();

  // Grows to run `count` tokens from `position` on, as far as pages are free, and says whether it now can.
  bool make_room(int position, int count);

  // Lets go of the pages that it does not need for that. No step in flight may use the seat.
  void shrink(int position, int count);

  // How many of `count` tokens from `position` on one row can run.
  int row_length(int position, int count) const;

  // If a chunk ends at `position`, returns its pages, for the step that completes it to hold. The seat keeps only those
  // that the next `count` tokens need, and they overwrite them: steps run in order.
  std::unique_ptr<const PageList> close_chunk(int position, int count);

  int drafter_reach() const { return pool_.layout_.drafter_reach; }
  Lane lane() const { return lane_; }
  std::span<const Page> state() const { return state_.pages(); }
  std::span<const Page> kv_pages() const { return kv_.pages(); }
  std::span<const Page> chunk_pages() const { return chunk_.pages(); }

 private:
  friend class SeatPool;
  explicit Seat(SeatPool& pool);

  bool grow(PageList& list, int pages);

  SeatPool& pool_;
  Lane lane_;
  PageList state_;
  PageList kv_;
  PageList chunk_;
};

}  // namespace headrace
