// How a step travels to the device and its results come back.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/views.h"
#include "backend/cuda/sampler/sample.h"
#include "backend/step.h"
#include "blocks/cache_layout.h"

namespace headrace::cuda {

struct StepHeader {
  int tokens = 0;
  int distinct_experts = 0;  // The kernels count here.
  // In host memory.
  ScoredToken* results = nullptr;
  int* distinct_experts_result = nullptr;
};

// A step's description. It has the same layout in host and device memory, and all that a decoding step needs comes
// first, so that one short copy brings it over.
struct StepArrays {
  StepHeader* header = nullptr;
  DeviceRow* rows = nullptr;
  SampleTask* decode_tasks = nullptr;  // In a step that only decodes, one for each row.
  Page* pages = nullptr;

  // Only in a step with prefill rows.
  Token* tokens = nullptr;  // Decoding rows leave their places undefined.
  SampleTask* tasks = nullptr;
  int* tile_sizes = nullptr;  // Tasks are run in tiles, which bounds the memory for logits.
};

// The sizes from which StepArrays are laid out.
struct StepGeometry {
  StepLimits limits;
  CacheLayout layout;
  int max_pages = 0;  // In all the lists of a step.
  int tile_tasks = 0;
  int vocabulary = 0;

  StepGeometry(const StepLimits& step_limits, CacheLayout cache_layout, int vocabulary_size);

  int max_tasks() const { return limits.rows + limits.tokens; }
  StepArrays carve(Carver& carver) const;
};

// What the host must know to queue a step's kernels.
struct StepShape {
  int decode_rows = 0;  // Dead rows included.
  int prefill_rows = 0;
  int tokens = 0;  // Dead tokens included.
  int tasks = 0;
  const DeviceRow* host_rows = nullptr;

  static StepShape decoding(int rows) { return {.decode_rows = rows, .tokens = rows, .tasks = rows}; }
};

// The host's side of one step in flight.
class StepBuffer {
 public:
  explicit StepBuffer(const StepGeometry& geometry);

  // Describes `step` and queues the copy to `device`. All rows beyond the step's are dead.
  StepShape upload(Step step, const StepArrays& device, cudaStream_t stream);

  // Marks the end of the step's work on `stream`.
  void record(cudaStream_t stream);

  // Waits for that mark.
  StepResult collect();

 private:
  int append_pages(std::span<const Page> pages);
  void describe_rows(Step step, StepShape& shape);
  void describe_tasks(Step step, SampleTask* tasks);

  StepGeometry geometry_;
  PinnedMemory memory_;
  StepArrays host_;
  ScoredToken* results_ = nullptr;
  int* distinct_experts_ = nullptr;
  Event done_ = make_event();

  int page_count_ = 0;
  int draw_count_ = 0;
  int score_count_ = 0;
};

}  // namespace headrace::cuda
