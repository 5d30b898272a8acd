#pragma once

#include <cuda_runtime_api.h>

#include <map>

#include "backend/cuda/program.h"
#include "backend/cuda/runtime/handles.h"

namespace headrace::cuda {

// Queues steps. It replays a graph for all but the target's part of a step with prefill rows.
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
  struct Graphs {
    Graph forward, verdict;
    Graph both;  // Only for narrow steps, which feel the few microseconds between two graphs.
  };

  // The shape of the graph that serves `shape`.
  DecodeShape padded(DecodeShape shape) const;
  ProposalShape padded(ProposalShape shape) const;

  void capture(DecodeShape shape);
  const Graphs* find(const StepShape& shape) const;
  void propose(ProposalShape shape) const;
  void replay(const Graph& graph) const;

  const Program& program_;
  StepLimits limits_;
  int max_tokens_;
  cudaStream_t stream_;
  std::map<DecodeShape, Graphs> decoding_;
  std::map<ProposalShape, Graph> proposing_;
};

}  // namespace headrace::cuda
