#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/pages/spill_memory.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// Copies pages in the order of the steps' stream.
//
// The bus is fifty times slower than the device's memory, so a page on its way to or from the host stops in a staging
// page, and crosses the bus on a second stream. Steps go on while pages leave, and while those for a later step arrive,
// as long as staging pages are free.
class PageCopier {
 public:
  // How many staging pages it wants.
  static int staging_pages(int64_t spill_bytes, int64_t page_bytes);

  PageCopier(const Arena& arena, const Arena& staging, int spill_pages, cudaStream_t steps);
  PageCopier(const PageCopier&) = delete;
  PageCopier& operator=(const PageCopier&) = delete;
  ~PageCopier() { cudaStreamSynchronize(bus_.get()); }

  void copy(std::span<const PageCopy> copies);

 private:
  // A page, and the stream that orders its uses.
  struct Place {
    std::byte* data;
    cudaStream_t stream;
  };

  bool is_in_arena(Page page) const { return index_of(page) >= 0 && index_of(page) < arena_.pages; }
  Place place_of(Page page) const;
  void relay(Place from, Place to);

  Arena arena_;
  Arena staging_;
  cudaStream_t steps_;
  OwnedStream bus_ = make_stream();
  SpillMemory spill_;
  std::vector<Event> last_uses_;  // Of each staging page.
  int next_staging_ = 0;
};

}  // namespace headrace::cuda
