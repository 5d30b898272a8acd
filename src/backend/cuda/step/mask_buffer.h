#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <span>

#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda {

// Takes a step's masks to the device on a stream of their own, while the step's layers run.
class MaskBuffer {
 public:
  explicit MaskBuffer(std::span<uint32_t> device) : device_(device), host_(allocate_pinned(device.size_bytes())) {}

  // Has `fill` write so many words. They replace the last masks after `unused`, and `reader` waits for them.
  void upload(size_t words, const std::function<void(std::span<uint32_t>)>& fill, cudaEvent_t unused,
              cudaStream_t reader) {
    const std::span masks(reinterpret_cast<uint32_t*>(host_.get()), words);
    check(cudaEventSynchronize(uploaded_.get()));
    fill(masks);
    check(cudaStreamWaitEvent(stream_.get(), unused));
    check(cudaMemcpyAsync(device_.data(), masks.data(), masks.size_bytes(), cudaMemcpyHostToDevice, stream_.get()));
    check(cudaEventRecord(uploaded_.get(), stream_.get()));
    check(cudaStreamWaitEvent(reader, uploaded_.get()));
  }

 private:
  std::span<uint32_t> device_;
  PinnedMemory host_;
  OwnedStream stream_ = make_stream();
  Event uploaded_ = make_event();
};

}  // namespace headrace::cuda
