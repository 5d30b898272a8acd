#include "scheduler/seat.h"

#include <cstdint>
#include <utility>

namespace headrace {

SeatPool::SeatPool(int lanes, int pages, CacheLayout layout)
    : lanes_(lanes), layout_(std::move(layout)), arena_(pages) {
  for (int index = lanes - 1; index >= 0; --index) free_lanes_.push_back(Lane{index});
}

std::shared_ptr<Seat> SeatPool::take(int tokens) {
  if (free_lanes_.empty() || arena_.free_pages() < layout_.pages_for(tokens)) return nullptr;
  std::shared_ptr<Seat> seat(new Seat(*this));
  seat->make_room(tokens);
  return seat;
}

Seat::Seat(SeatPool& pool)
    : pool_(pool), lane_(pool.free_lanes_.back()), state_(pool.arena_, pool.layout_.state_pages), kv_(pool.arena_, 0) {
  pool_.free_lanes_.pop_back();
}

Seat::~Seat() { pool_.free_lanes_.push_back(lane_); }

bool Seat::make_room(int tokens) {
  while (int64_t{kv_.size()} * pool_.layout_.page_tokens < tokens) {
    if (pool_.arena_.free_pages() == 0) return false;
    kv_.grow();
  }
  return true;
}

}  // namespace headrace
