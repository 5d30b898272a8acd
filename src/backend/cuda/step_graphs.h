#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>

#include "backend/cuda/program.h"
#include "backend/cuda/runtime/handles.h"

namespace headrace::cuda {

// Queues steps. It replays a graph for all but the target's part of a step with prefill rows. Groups that share experts
// choose by their agreed size alone, so they all replay the same graph, or none.
class StepGraphs {
 public:
  StepGraphs(const Program& program, const StepGeometry& geometry, cudaStream_t stream)
      : program_(program), limits_(geometry.limits), max_tokens_(geometry.max_decode_tokens()), stream_(stream) {}

  // Until then, every kernel is launched by itself.
  void capture();

  void run(const StepShape& shape) const;

  // The same in two parts, of which the first needs no mask.
  void begin(const StepShape& shape) const;
  void finish(const StepShape& shape) const;

 private:
  struct Recording {
    Graph graph;
    Traffic traffic;
  };

  struct Graphs {
    Recording forward, verdict;
    Recording both;  // Only for narrow steps, which feel the few microseconds between two graphs.
  };

  // The shape of the graph that serves `shape`.
  DecodeShape padded(DecodeShape shape) const;
  ProposalShape padded(ProposalShape shape) const;

  Recording record(const std::function<void()>& queue) const;
  void capture(DecodeShape shape);
  const Graphs* find(const StepShape& shape) const;
  void propose(ProposalShape shape) const;
  void replay(const Recording& recording) const;

  const Program& program_;
  StepLimits limits_;
  int max_tokens_;
  cudaStream_t stream_;
  std::map<DecodeShape, Graphs> decoding_;
  std::map<ProposalShape, Recording> proposing_;
};

}  // namespace headrace::cuda
