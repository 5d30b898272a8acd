// A step on the device: what the host says of it, and what its first kernel makes of that.
//
// Only a lane knows where its sequence stands and which drafts it has, so the host gives bounds for the decoding rows.
// The prefill rows' tokens come first, at places that the host knows, and the decoding rows' tokens are packed after
// them. Tasks likewise: first the scored tokens, and then the draws in the rows' order.
#pragma once

#include <compare>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/views.h"
#include "backend/cuda/sampler/sample.h"
#include "backend/step.h"
#include "blocks/cache_layout.h"

namespace headrace::cuda {

// A Row, for the device.
struct StepRow {
  DeviceRow row;  // If it decodes, its tokens and positions are yet to be settled.
  bool decodes = false;
  bool draws = false;
  bool scores = false;
  uint8_t top_count = 0;
  int drafts = 0;
  int proposes = 0;
  float min_confidence = 0;
  const uint32_t* masks = nullptr;  // One for each draw, if it is constrained.
  Guess guess;

  // In host memory, which spares a copy back.
  Run* run = nullptr;
  ScoredToken* drawn = nullptr;   // One for each draw.
  TracedDraft* traced = nullptr;  // Optional: one for each draft that it proposes.
};

struct StepHeader {
  int rows = 0;
  int prefill_tokens = 0;
  int scored_tokens = 0;
  int* distinct_experts = nullptr;  // In host memory.
};

// It has the same layout in host and device memory. Rows run backwards from the header and pages onwards from it, so
// one short copy brings over all that decoding needs.
struct StepDescription {
  StepRow* first_row = nullptr;
  StepHeader* header = nullptr;
  Page* pages = nullptr;

  // The host fills these only as far as the prefill rows go.
  DeviceSnapshot* snapshots = nullptr;
  Token* tokens = nullptr;
  Token* next_tokens = nullptr;  // What follows each token: given, or drawn after it.
  SampleTask* tasks = nullptr;

  HEADRACE_PORTABLE StepRow& row(int index) const { return first_row[-index]; }
};

struct StepArrays : StepDescription {
  DeviceRow* rows = nullptr;
  int* live_tokens = nullptr;
  int* live_tasks = nullptr;  // In each tile. Tasks are run in tiles, which bounds the memory for logits.
  bool* stops = nullptr;      // For each token that draws.
  int* distinct_experts = nullptr;

  int tile_tasks = 0;
  int chunk_tokens = 0;  // 0 if no block has chunks.
};

// The sizes from which a step's memory is laid out.
struct StepGeometry {
  StepLimits limits;
  CacheLayout layout;
  int vocabulary = 0;

  int max_pages() const;  // In all the lists of a step.
  int max_decode_tokens() const;
  int max_tasks() const { return limits.rows + limits.tokens; }
  int tile_tasks() const;

  StepDescription carve_description(Carver& carver) const;
  StepArrays carve(Carver& carver) const;
};

// Bounds for a step's decoding rows.
struct DecodeShape {
  int rows = 0;
  int tokens = 0;
  int row_tokens = 1;

  auto operator<=>(const DecodeShape&) const = default;
};

// Bounds for the rows that propose.
struct ProposalShape {
  int seats = 0;
  int drafts = 0;

  auto operator<=>(const ProposalShape&) const = default;
};

// What the host must know to queue a step's kernels.
struct StepShape {
  DecodeShape decoding;
  StepSize agreed;  // Of this group's step, and of those that share its routed experts.
  int prefill_rows = 0;
  int prefill_tokens = 0;
  int prefill_tasks = 0;
  const DeviceRow* host_rows = nullptr;  // The prefill rows.
  const DeviceSnapshot* host_snapshots = nullptr;
  ProposalShape proposals;
  int masks = 0;

  int rows() const { return decoding.rows + prefill_rows; }
  int tokens() const { return decoding.tokens + prefill_tokens; }
  int tasks() const { return decoding.tokens + prefill_tasks; }
};

}  // namespace headrace::cuda
