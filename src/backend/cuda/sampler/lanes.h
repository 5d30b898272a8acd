// What the device remembers of each lane between steps.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "backend/cuda/runtime/memory.h"
#include "backend/drafts.h"
#include "backend/sampling.h"

namespace headrace::cuda {

inline constexpr int kMaxVocabulary = 400'000;  // A row of logits stays in one cluster's shared memory.

// Setting the position is the whole commit: the caches ignore what lies beyond it.
struct LaneProgress {
  int position = 0;  // How many tokens the caches hold, and thus where the anchor stands.
  Token anchor = 0;
  bool stopped = false;
  Drafts proposal;
};

struct DeviceLane {
  LaneProgress progress;
  Distribution distribution;
  int stop_count = 0;
  int biased_count = 0;
  int suppressed_count = 0;
  int suppressed_until = 0;
  Token stop_tokens[kMaxStopTokens];
  Token suppressed[kMaxSuppressedTokens];
  BiasedToken biased[kMaxBiasedTokens];
};

struct Lanes {
  static constexpr uint32_t kInPrompt = 1U << 31;

  DeviceLane* lanes = nullptr;
  // [lanes][vocabulary]: kInPrompt and the times in the output. Defined only for a lane with penalties.
  uint32_t* occurrences = nullptr;
  int vocabulary = 0;

  HEADRACE_PORTABLE DeviceLane& operator[](Lane lane) const { return lanes[index_of(lane)]; }

  HEADRACE_PORTABLE uint32_t* occurrences_of(Lane lane) const {
    return occurrences + int64_t{index_of(lane)} * vocabulary;
  }
};

Lanes carve_lanes(Carver& carver, int count, int vocabulary);

// Queues the copies that make `lane` sample as Backend::bind describes.
void bind_lane(const Lanes& lanes, Lane lane, const Sampling& sampling, std::span<const Token> prompt,
               std::span<const Token> output, cudaStream_t stream);

}  // namespace headrace::cuda
