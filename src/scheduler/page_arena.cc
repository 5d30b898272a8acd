#include "scheduler/page_arena.h"

#include "core/error.h"

namespace headrace {

// The top of the arena is handed out first, so that an offset that overflows shows at once and not after hours.
PageArena::PageArena(int pages) : references_(pages), free_(pages) {
  for (int index = 0; index < pages; ++index) free_[index] = Page{index};
}

Page PageArena::allocate(Hold hold) {
  invariant(available_pages() > 0, "a page is taken only when one is available");
  while (free_.empty()) evict_();
  const Page page = free_.back();
  free_.pop_back();
  retain(page, hold);
  return page;
}

void PageArena::retain(Page page, Hold hold) {
  References& references = references_[index_of(page)];
  ++references.all;
  if (hold == Hold::kInUse && references.in_use++ == 0) ++used_;
}

void PageArena::release(Page page, Hold hold) {
  References& references = references_[index_of(page)];
  invariant(references.all > 0, "a page is released only by a holder");
  if (hold == Hold::kInUse && --references.in_use == 0) --used_;
  if (--references.all == 0) free_.push_back(page);
}

PageList& PageList::operator=(PageList&& other) noexcept {
  truncate(0);
  arena_ = other.arena_;
  hold_ = other.hold_;
  pages_.swap(other.pages_);
  return *this;
}

bool PageList::grow_to(int count) {
  while (size() < count && arena_->available_pages() > 0) pages_.push_back(arena_->allocate(hold_));
  return size() >= count;
}

void PageList::share(std::span<const Page> pages) {
  for (const Page page : pages) arena_->retain(pages_.emplace_back(page), hold_);
}

void PageList::replace(int index, Page page) {
  arena_->retain(page, hold_);
  arena_->release(std::exchange(pages_[index], page), hold_);
}

// When there is no room for a copy, eviction goes on until the cache has let go of the page itself.
void PageList::own(int index) {
  const Page page = pages_[index];
  const auto is_shared = [&] { return arena_->references_[index_of(page)].all > 1; };
  while (is_shared() && arena_->free_.empty()) arena_->evict_();
  if (!is_shared()) return;
  pages_[index] = arena_->allocate(hold_);
  arena_->queue_copy(page, pages_[index]);
  arena_->release(page, hold_);
}

void PageList::truncate(int count) {
  for (; size() > count; pages_.pop_back()) arena_->release(pages_.back(), hold_);
}

}  // namespace headrace
