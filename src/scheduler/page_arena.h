// Who holds which page of the cache arena. The bytes themselves are the back end's.
//
// The back end runs copies and steps in the order in which it gets them. A page can therefore go to a new holder while
// work that was queued for the old one is still in flight.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "core/ids.h"

namespace headrace {

// A page that only the prefix cache holds is available: whoever needs it gets it.
enum class Hold : uint8_t { kInUse, kCached };

// Counts the references to each page. Pages are held only through PageLists, all of which it must outlive.
class PageArena {
 public:
  explicit PageArena(int pages);
  PageArena(const PageArena&) = delete;
  PageArena& operator=(const PageArena&) = delete;

  // `evict` is called until a page is free, whenever one is needed and all that are available are cached.
  void on_shortage(std::function<void()> evict) { evict_ = std::move(evict); }

  int pages() const { return static_cast<int>(references_.size()); }
  int free_pages() const { return static_cast<int>(free_.size()); }
  int used_pages() const { return used_; }
  int available_pages() const { return pages() - used_; }
  int cached_pages() const { return available_pages() - free_pages(); }
  bool in_use(Page page) const { return references_[index_of(page)].in_use > 0; }

  // The back end must get these before the next step.
  void queue_copy(Page from, Page to) { copies_.push_back({from, to}); }
  std::vector<PageCopy> take_copies() { return std::exchange(copies_, {}); }

 private:
  friend class PageList;

  struct References {
    int all = 0;
    int in_use = 0;
  };

  Page allocate(Hold hold);
  void retain(Page page, Hold hold);
  void release(Page page, Hold hold);

  std::vector<References> references_;
  std::vector<Page> free_;
  int used_ = 0;
  std::function<void()> evict_;
  std::vector<PageCopy> copies_;
};

// Holds a reference to each of its pages. A page is free again when its last holder is gone.
class PageList {
 public:
  explicit PageList(PageArena& arena, Hold hold = Hold::kInUse) : arena_(&arena), hold_(hold) {}
  PageList(PageArena& arena, Hold hold, std::span<const Page> shared) : PageList(arena, hold) { share(shared); }
  PageList(PageList&& other) noexcept = default;
  PageList& operator=(PageList&& other) noexcept;
  ~PageList() { truncate(0); }

  // Appends new pages as far as any are available, and says whether it now has `count`.
  bool grow_to(int count);

  // Appends pages that others hold too.
  void share(std::span<const Page> pages);

  // Swaps one of its pages for one that others hold too.
  void replace(int index, Page page);

  // Makes a page safe to write, by a copy if need be. If others use it, a page must be available.
  void own(int index);

  // Lets go of all pages but the first `count`.
  void truncate(int count);

  int size() const { return static_cast<int>(pages_.size()); }
  std::span<const Page> pages() const { return pages_; }

 private:
  PageArena* arena_;
  Hold hold_;
  std::vector<Page> pages_;
};

inline int chunk_pages_before(const CacheLayout& layout, int position) {
  return layout.chunks ? layout.chunks->pages_for(position, 0) : 0;
}

// The pages that hold one sequence's caches.
struct Caches {
  explicit Caches(PageArena& arena) : state(arena), kv(arena), chunk(arena) {}

  PageList state;
  PageList kv;
  PageList chunk;
};

}  // namespace headrace
