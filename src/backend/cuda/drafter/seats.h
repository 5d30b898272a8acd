// The rows that propose, as the drafter's passes see them. Each takes a seat, unless its lane has stopped.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/sampler/lanes.h"
#include "backend/cuda/step/step_arrays.h"

namespace headrace::cuda {

// Of a block drafter. A chain has the size 0.
struct BlockShape {
  int size = 0;
  Token mask_token = 0;
  int first_drafting_slot = 0;
};

// sigmoid(weight . the first `width` values of a slot + bias). Without a weight, every confidence is 1.
struct ConfidenceHead {
  const float* weight = nullptr;
  const float* bias = nullptr;
  int width = 0;
};

// What belongs to a seat's d-th draft is at d * ProposalShape::seats + seat.
struct Seats {
  struct Counts {
    int block_tokens;
    int places[kMaxDrafts];  // Up to the last live seat's d-th draft. The first is the number of live seats.
  };

  Counts* counts = nullptr;
  int* step_rows = nullptr;   // For each seat.
  DeviceRow* rows = nullptr;  // Of the pass that makes the draft. A block has only the first.
  SampleTask* tasks = nullptr;
  Token* tokens = nullptr;        // The one before the draft. Those that are drawn thus follow the anchors.
  int* sources = nullptr;         // In a block, the draft's slot. In a chain, the last committed token of the step.
  Token* block_tokens = nullptr;  // [seat][BlockShape::size]

  static Seats carve(Carver& carver, int seats, int drafts, const BlockShape& block);
};

// After the commit, fills all of `seats` but the drafts. A fence must follow.
void take_seats(const Seats& seats, ProposalShape shape, const BlockShape& block, const StepArrays& step,
                const Lanes& lanes, cudaStream_t stream);

// Cuts each seat's drafts to what its row asks for, leaves them in its lane, and tells the host. `slots` has the
// confidence head's input for each draft.
void leave_proposals(const Seats& seats, ProposalShape shape, const ConfidenceHead& head, PerToken<const bf16> slots,
                     const StepArrays& step, const Lanes& lanes, cudaStream_t stream);

}  // namespace headrace::cuda
