#include "scheduler/seat.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/error.h"

namespace headrace {

SeatPool::SeatPool(int lanes, int pages, CacheLayout layout)
    : lanes_(lanes), layout_(std::move(layout)), arena_(pages) {
  for (int index = lanes - 1; index >= 0; --index) free_lanes_.push_back(Lane{index});
}

// KV pages and chunk pages are only ever appended to, so the full ones stay shared.
std::shared_ptr<Seat> SeatPool::take(Caches caches, int position, int length) {
  for (int index = 0; index < caches.state.size(); ++index) caches.state.own(index);
  if (position % layout_.page_tokens != 0) caches.kv.own(caches.kv.size() - 1);
  if (layout_.chunks && layout_.chunks->offset_of(position) % layout_.chunks->page_tokens != 0) {
    caches.chunk.own(caches.chunk.size() - 1);
  }
  const bool has_state = caches.state.grow_to(layout_.state_pages);
  std::shared_ptr<Seat> seat(new Seat(*this, std::move(caches), position));
  invariant(has_state && seat->make_room(position, length - position), "a seat is taken only when it fits");
  return seat;
}

Seat::Seat(SeatPool& pool, Caches caches, int position)
    : pool_(pool), lane_(pool.free_lanes_.back()), caches_(std::move(caches)), chunk_(chunk_of(position)) {
  pool_.free_lanes_.pop_back();
}

Seat::~Seat() { pool_.free_lanes_.push_back(lane_); }

int Seat::chunk_of(int position) const { return pool_.layout_.chunks ? position / pool_.layout_.chunks->tokens : 0; }

void Seat::move_to(int position) {
  if (chunk_of(position) > chunk_) caches_.chunk.truncate(0);
  chunk_ = chunk_of(position);
}

bool Seat::make_room(int position, int count) {
  const CacheLayout& layout = pool_.layout_;
  return caches_.kv.grow_to(ceil_div(position + count, layout.page_tokens)) &&
         (!layout.chunks || caches_.chunk.grow_to(layout.chunks->pages_for(position, count)));
}

void Seat::shrink(int position, int count) {
  const CacheLayout& layout = pool_.layout_;
  caches_.kv.truncate(ceil_div(position + count, layout.page_tokens));
  if (layout.chunks) caches_.chunk.truncate(layout.chunks->pages_for(position, count));
}

int Seat::row_length(int position, int count) const {
  const std::optional<ChunkLayout>& chunks = pool_.layout_.chunks;
  return chunks ? std::min(count, chunks->room_at(position)) : count;
}

std::span<const Page> Seat::chunk_pages_before(int position) const {
  return chunk_pages().first(headrace::chunk_pages_before(pool_.layout_, position));
}

}  // namespace headrace
