#include <algorithm>

#include "backend/cuda/pages/page_copier.h"
#include "backend/cuda/runtime/launch.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kStagingBytes = 256 << 20;
constexpr int64_t kMaxStagingPages = 256;

struct CopyList {
  static constexpr int kCapacity = 256;

  int count = 0;
  PageCopy copies[kCapacity];
};

// A thread has the same 16 bytes of every page, so the copies take effect in their order.
__global__ void copy_kernel(Arena arena, const __grid_constant__ CopyList list) {
  const int64_t offset = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * int64_t{sizeof(uint4)};
  wait_for_earlier_kernels();
  if (offset >= arena.page_bytes) return;
  for (int i = 0; i < list.count; ++i) {
    *arena.at<uint4>(list.copies[i].to, offset) = *arena.at<uint4>(list.copies[i].from, offset);
  }
}

}  // namespace

int PageCopier::staging_pages(int64_t spill_bytes, int64_t page_bytes) {
  return static_cast<int>(std::min({spill_bytes / page_bytes, ceil_div(kStagingBytes, page_bytes), kMaxStagingPages}));
}

PageCopier::PageCopier(const Arena& arena, const Arena& staging, int spill_pages, cudaStream_t steps)
    : arena_(arena), staging_(staging), steps_(steps), spill_(spill_pages, arena.page_bytes) {
  for (int i = 0; i < staging.pages; ++i) last_uses_.push_back(make_event());
}

void PageCopier::copy(std::span<const PageCopy> copies) {
  CopyList list;
  const auto flush = [&] {
    const dim3 grid(ceil_div<int64_t>(arena_.page_bytes, kThreads * sizeof(uint4)));
    if (list.count > 0) launch(copy_kernel, {grid, kThreads}, steps_, arena_, list);
    list.count = 0;
  };
  for (const PageCopy& copy : copies) {
    if (is_in_arena(copy.from) && is_in_arena(copy.to)) {
      list.copies[list.count++] = copy;
      if (list.count == CopyList::kCapacity) flush();
    } else {
      flush();
      relay(place_of(copy.from), place_of(copy.to));
    }
  }
  flush();
}

PageCopier::Place PageCopier::place_of(Page page) const {
  if (is_in_arena(page)) return {arena_.at<std::byte>(page), steps_};
  return {spill_.page(index_of(page) - arena_.pages), bus_.get()};
}

void PageCopier::relay(Place from, Place to) {
  std::byte* staged = staging_.at<std::byte>(Page{next_staging_});
  cudaEvent_t last_use = last_uses_[next_staging_].get();
  next_staging_ = (next_staging_ + 1) % staging_.pages;
  const auto move = [&](std::byte* target, const std::byte* source, cudaStream_t stream) {
    check(cudaStreamWaitEvent(stream, last_use));
    check(cudaMemcpyAsync(target, source, arena_.page_bytes, cudaMemcpyDefault, stream));
    check(cudaEventRecord(last_use, stream));
  };
  move(staged, from.data, from.stream);
  move(to.data, staged, to.stream);
}

}  // namespace headrace::cuda
