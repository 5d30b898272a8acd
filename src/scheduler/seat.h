// All that a running sequence holds in the back end: a lane, a state slot and KV pages.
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

  // Grows to hold `tokens`, as far as pages are free, and says whether it now does.
  bool make_room(int tokens);

  Lane lane() const { return lane_; }
  std::span<const Page> state() const { return state_.pages(); }
  std::span<const Page> kv_pages() const { return kv_.pages(); }

 private:
  friend class SeatPool;
  explicit Seat(SeatPool& pool);

  SeatPool& pool_;
  Lane lane_;
  PageList state_;
  PageList kv_;
};

}  // namespace headrace
