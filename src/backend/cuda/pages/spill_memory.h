#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <thread>
#include <vector>

namespace headrace::cuda {

// Pages in pinned host memory. Pinning takes a second for every few gigabytes, so a thread does it, piece by piece,
// while the back end already runs.
class SpillMemory {
 public:
  SpillMemory(int pages, int64_t page_bytes);

  // Waits if the thread has not come so far.
  std::byte* page(int index) const;

 private:
  struct Release {
    void operator()(std::byte* data) const;
  };
  using Piece = std::unique_ptr<std::byte, Release>;

  static Piece pin(size_t bytes, int gpu);

  int64_t page_bytes_;
  int piece_pages_;
  std::vector<std::shared_future<Piece>> pieces_;
  std::jthread pinner_;
};

}  // namespace headrace::cuda
