#include "scheduler/page_arena.h"

#include "core/error.h"

namespace headrace {

// The top of the arena is handed out first, so that an offset that overflows shows at once and not after hours.
PageArena::PageArena(int pages) : references_(pages), free_(pages) {
  for (int index = 0; index < pages; ++index) free_[index] = Page{index};
}

Page PageArena::allocate() {
  invariant(!free_.empty(), "a page is taken only when one is free");
  const Page page = free_.back();
  free_.pop_back();
  retain(page);
  return page;
}

void PageArena::retain(Page page) { ++references_[index_of(page)]; }

void PageArena::release(Page page) {
  int& references = references_[index_of(page)];
  invariant(references > 0, "a page is released only by a holder");
  if (--references == 0) free_.push_back(page);
}

PageList::PageList(PageArena& arena, int count) : arena_(arena) {
  while (size() < count) grow();
}

PageList::PageList(const PageList& other) : arena_(other.arena_), pages_(other.pages_) {
  for (const Page page : pages_) arena_.retain(page);
}

PageList::~PageList() {
  for (const Page page : pages_) arena_.release(page);
}

void PageList::truncate(int count) {
  for (; size() > count; pages_.pop_back()) arena_.release(pages_.back());
}

}  // namespace headrace
