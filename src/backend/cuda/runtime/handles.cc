#include "backend/cuda/runtime/handles.h"

#include "backend/cuda/runtime/check.h"

namespace headrace::cuda {

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return OwnedStream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

Graph capture_graph(cudaStream_t stream, const std::function<void()>& queue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  queue();
  cudaGraph_t recording = nullptr;
  check(cudaStreamEndCapture(stream, &recording));
  const Owned<cudaGraph_t, cudaGraphDestroy> owned_recording(recording);

  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recording));
  Graph graph(executable);
  check(cudaGraphUpload(executable, stream));
  return graph;
}

}  // namespace headrace::cuda
