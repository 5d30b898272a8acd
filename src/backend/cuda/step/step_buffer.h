#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <vector>

#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/step/step_arrays.h"

namespace headrace::cuda {

// The host's side of one step in flight: how it travels to the device, and how its results come back.
class StepBuffer {
 public:
  // `masks` is where the device will have those of a constrained step.
  StepBuffer(const StepGeometry& geometry, const StepDescription& device, const uint32_t* masks, bool traces_drafts);

  // Describes `step` and queues the copies to the device. A group that is idle while others are not gets a dead row.
  const StepShape& upload(Step step, const StepSize& agreed, cudaStream_t stream);
  const StepShape& shape() const { return shape_; }

  // Marks the end of the step's work, which exchanged so much.
  void end(const Traffic& traffic, cudaStream_t stream);
  cudaEvent_t done() const { return done_.get(); }

  // Once that mark has been reached.
  StepResult result() const;

 private:
  void check_row(const Row& row) const;
  int append_pages(std::span<const Page> pages);
  DeviceRow describe_caches(const Row& row);
  void describe_prefill(const Row& row, DeviceRow& described);
  void describe_draws(const Row& row, StepRow& described);

  StepGeometry geometry_;
  StepDescription device_;
  const uint32_t* masks_;

  PinnedMemory memory_;
  StepDescription host_;
  Run* runs_ = nullptr;
  ScoredToken* drawn_ = nullptr;
  ScoredToken* scored_ = nullptr;
  TracedDraft* traced_ = nullptr;
  int* distinct_experts_ = nullptr;
  Event done_ = make_event();

  StepShape shape_;
  Traffic traffic_;
  std::vector<DeviceRow> prefill_rows_;
  struct Counts {
    int pages = 0;
    int snapshots = 0;
    int runs = 0;
    int drawn = 0;
    int scored = 0;
  } counts_;
};

}  // namespace headrace::cuda
