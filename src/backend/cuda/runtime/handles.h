// Owners of CUDA's streams, events and graphs.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <type_traits>

namespace headrace::cuda {

template <typename Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};

template <typename Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

OwnedStream make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);

// Records what `queue` puts on `stream`, without running it, and makes it ready to launch.
Graph capture_graph(cudaStream_t stream, const std::function<void()>& queue);

}  // namespace headrace::cuda
