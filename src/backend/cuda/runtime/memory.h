// Owners of CUDA memory, and a way to lay several arrays out in one allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/cuda/runtime/check.h"
#include "backend/cuda/runtime/views.h"
#include "core/portable.h"

namespace headrace::cuda {

struct FreeDevice {
  void operator()(std::byte* data) const { cudaFree(data); }
};

struct FreePinned {
  void operator()(std::byte* data) const { cudaFreeHost(data); }
};

using DeviceMemory = std::unique_ptr<std::byte, FreeDevice>;

// Page-locked host memory, which kernels can address too.
using PinnedMemory = std::unique_ptr<std::byte, FreePinned>;

inline DeviceMemory allocate_device(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return DeviceMemory(static_cast<std::byte*>(data));
}

inline PinnedMemory allocate_pinned(size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes));
  return PinnedMemory(static_cast<std::byte*>(data));
}

// Hands out consecutive, aligned arrays. Without a base it only measures, so one function both sizes and divides a
// buffer, and the two cannot disagree.
class Carver {
 public:
  explicit Carver(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <typename T>
  T* take(int64_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  template <typename T>
  PerToken<T> take_rows(int tokens, int width) {
    return {take<T>(int64_t{tokens} * width), width};
  }

  size_t bytes() const { return bytes_; }
  bool measuring() const { return base_ == nullptr; }

 private:
  static constexpr size_t kAlignment = 256;

  std::byte* base_;
  size_t bytes_ = 0;
};

}  // namespace headrace::cuda
