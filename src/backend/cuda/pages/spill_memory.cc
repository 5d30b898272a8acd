#include "backend/cuda/pages/spill_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "backend/cuda/device.h"
#include "backend/cuda/runtime/check.h"
#include "core/portable.h"

namespace headrace::cuda {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr int64_t kPieceBytes = 32 << 20;

}  // namespace

SpillMemory::SpillMemory(int pages, int64_t page_bytes)
    : page_bytes_(page_bytes), piece_pages_(static_cast<int>(ceil_div(kPieceBytes, page_bytes))) {
  std::vector<std::packaged_task<Piece()>> tasks;
  for (int first = 0; first < pages; first += piece_pages_) {
    const size_t bytes = std::min(piece_pages_, pages - first) * page_bytes;
    pieces_.emplace_back(tasks.emplace_back([bytes, gpu = current_gpu()] { return pin(bytes, gpu); }).get_future());
  }
  pinner_ = std::jthread([tasks = std::move(tasks)](const std::stop_token& stop) mutable {
    for (size_t i = 0; i < tasks.size() && !stop.stop_requested(); ++i) tasks[i]();
  });
}

std::byte* SpillMemory::page(int index) const {
  return pieces_.at(index / piece_pages_).get().get() + index % piece_pages_ * page_bytes_;
}

// The driver holds up other threads' calls while it pins, so the memory is made resident first.
SpillMemory::Piece SpillMemory::pin(size_t bytes, int gpu) {
  use_gpu(gpu);
  bytes = round_up(bytes, kHugePageBytes);
  Piece piece(static_cast<std::byte*>(std::aligned_alloc(kHugePageBytes, bytes)));
  if (!piece) throw std::bad_alloc();
  madvise(piece.get(), bytes, MADV_HUGEPAGE);
  std::memset(piece.get(), 0, bytes);
  check(cudaHostRegister(piece.get(), bytes, cudaHostRegisterDefault));
  return piece;
}

void SpillMemory::Release::operator()(std::byte* data) const {
  cudaHostUnregister(data);
  std::free(data);
}

}  // namespace headrace::cuda
