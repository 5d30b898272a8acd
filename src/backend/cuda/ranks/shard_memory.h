// The scratch of a rank that shares its work with others.
#pragma once

#include <cstddef>

#include "backend/cuda/ranks/sharing.h"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda {

// Whether a shard runs these routed experts apart from the rest of their block: because a collective lies between the
// two, or because the fused kernels gate a shared expert only if it is stacked with the others.
inline bool runs_in_stages(const ExpertWeights& experts, bool spans_groups) {
  return spans_groups || experts.latent || (experts.has_shared_gate && experts.separate_shared);
}

// What such experts read and yield for each token.
inline int routed_width(const ExpertWeights& experts) { return experts.mlps.gate_up.cols; }

// For each token, all that they need of it. The fields of a record are adjacent, so one collective carries them.
struct ExpertRecords {
  ExpertRecords(std::byte* base, const ExpertWeights& experts, int first = 0);

  static int64_t bytes_each(const ExpertWeights& experts);

  PerToken<float> logits;
  PerToken<bf16> inputs;
  PerToken<int> live_counts;  // In a group's first record: how many of its records are live.
};

struct ShardMemory {
  // The most that any pass needs.
  struct Shape {
    Sharing sharing;
    int tokens = 0;
    int group_tokens = 0;  // In a pass of the target.
    int hidden = 0;
    int64_t logits = 0;  // In a tile.
    int routed_width = 0;
    int64_t record_bytes = 0;

    void add(const ExpertWeights& experts);
  };

  // It takes nothing if the rank shares nothing.
  static ShardMemory carve(Carver& carver, const Shape& shape);

  float* parts = nullptr;  // This rank's part of a block's output, and right after it of the routed experts' sum.
  float* logit_parts = nullptr;
  std::byte* records = nullptr;  // Of each group.
  void* routed_state = nullptr;  // For a narrow stream of that sum.

  // All groups' live tokens go through the experts in tiles, which are no larger than a group's step can be.
  struct {
    int tile_tokens = 0;
    int* places = nullptr;
    int* tile_counts = nullptr;
    std::byte* tile_records = nullptr;
    float* tile_sums = nullptr;
    float* sums = nullptr;  // Laid out as the records are.
  } peers;
};

}  // namespace headrace::cuda
