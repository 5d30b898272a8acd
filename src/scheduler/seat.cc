#include "scheduler/seat.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace headrace {

SeatPool::SeatPool(int lanes, int pages, CacheLayout layout)
    : lanes_(lanes), layout_(std::move(layout)), arena_(pages) {
  for (int index = lanes - 1; index >= 0; --index) free_lanes_.push_back(Lane{index});
}

std::shared_ptr<Seat> SeatPool::take(int tokens) {
  if (free_lanes_.empty() || arena_.free_pages() < layout_.pages_for(tokens)) return nullptr;
  std::shared_ptr<Seat> seat(new Seat(*this));
  seat->make_room(0, tokens);
  return seat;
}

Seat::Seat(SeatPool& pool)
    : pool_(pool),
      lane_(pool.free_lanes_.back()),
      state_(pool.arena_, pool.layout_.state_pages),
      kv_(pool.arena_, 0),
      chunk_(pool.arena_, 0) {
  pool_.free_lanes_.pop_back();
}

Seat::~Seat() { pool_.free_lanes_.push_back(lane_); }

bool Seat::make_room(int position, int count) {
  const CacheLayout& layout = pool_.layout_;
  return grow(kv_, ceil_div(position + count, layout.page_tokens)) &&
         (!layout.chunks || grow(chunk_, layout.chunks->pages_for(position, count)));
}

void Seat::shrink(int position, int count) {
  const CacheLayout& layout = pool_.layout_;
  kv_.truncate(ceil_div(position + count, layout.page_tokens));
  if (layout.chunks) chunk_.truncate(layout.chunks->pages_for(position, count));
}

int Seat::row_length(int position, int count) const {
  const std::optional<ChunkLayout>& chunks = pool_.layout_.chunks;
  return chunks ? std::min(count, chunks->room_at(position)) : count;
}

std::unique_ptr<const PageList> Seat::close_chunk(int position, int count) {
  const std::optional<ChunkLayout>& chunks = pool_.layout_.chunks;
  if (!chunks || chunks->offset_of(position) != 0) return nullptr;
  auto closed = std::make_unique<const PageList>(chunk_);
  chunk_.truncate(chunks->pages_for(position, count));
  return closed;
}

bool Seat::grow(PageList& list, int pages) {
  while (list.size() < pages && pool_.arena_.free_pages() > 0) list.grow();
  return list.size() >= pages;
}

}  // namespace headrace
