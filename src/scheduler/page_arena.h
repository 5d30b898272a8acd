// Who holds which page of the cache arena. The bytes themselves are the back end's.
#pragma once

#include <span>
#include <vector>

#include "core/ids.h"

namespace headrace {

// Counts the references to each page. Pages are held only through PageLists, all of which it must outlive.
class PageArena {
 public:
  explicit PageArena(int pages);
  PageArena(const PageArena&) = delete;
  PageArena& operator=(const PageArena&) = delete;

  int pages() const { return static_cast<int>(references_.size()); }
  int free_pages() const { return static_cast<int>(free_.size()); }
  int used_pages() const { return pages() - free_pages(); }

 private:
  friend class PageList;

  Page allocate();
  void retain(Page page);
  void release(Page page);

  std::vector<int> references_;
  std::vector<Page> free_;
};

// Holds a reference to each of its pages. A copy shares them, and a page is free again when its last holder is gone.
class PageList {
 public:
  // The arena must have `count` free pages.
  PageList(PageArena& arena, int count);
  PageList(const PageList& other);
  PageList& operator=(const PageList&) = delete;
  ~PageList();

  // Appends a page; the arena must have a free one.
  void grow() { pages_.push_back(arena_.allocate()); }

  // Lets go of all pages but the first `count`.
  void truncate(int count);

  int size() const { return static_cast<int>(pages_.size()); }
  std::span<const Page> pages() const { return pages_; }

 private:
  PageArena& arena_;
  std::vector<Page> pages_;
};

}  // namespace headrace
