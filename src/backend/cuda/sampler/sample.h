// The kernel that turns logits into tokens and logprobs, as backend/sampling.h defines them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/cuda/runtime/views.h"
#include "backend/sampling.h"

namespace headrace::cuda {

inline constexpr int kMaxVocabulary = 400'000;  // A row of logits stays in one cluster's shared memory.

struct LaneSettings {
  Distribution distribution;
  int biased_count = 0;
  int suppressed_count = 0;
  int suppressed_until = 0;
  Token suppressed[kMaxSuppressedTokens];
  BiasedToken biased[kMaxBiasedTokens];
};

// What the device remembers of each lane between steps.
struct Lanes {
  static constexpr uint32_t kInPrompt = 1U << 31;

  LaneSettings* settings = nullptr;
  Token* last_tokens = nullptr;
  // [lanes][vocabulary]: kInPrompt and the times in the output. Defined only for a lane with penalties.
  uint32_t* occurrences = nullptr;
  int vocabulary = 0;

  HEADRACE_PORTABLE uint32_t* occurrences_of(Lane lane) const {
    return occurrences + int64_t{index_of(lane)} * vocabulary;
  }
};

// What to do with one row of logits.
struct SampleTask {
  int source = 0;  // The step's token whose logits these are.
  bool draws = false;
  bool scores = false;  // Whether to report logprobs.
  uint8_t top_count = 0;
  Lane lane{};       // Of a draw.
  int position = 0;  // Where the drawn token will stand.
  Token given = 0;   // The token to score, if none is drawn.
};

struct SampleArgs {
  PerToken<const float> logits;  // Each row is padded to a multiple of 4.
  const SampleTask* tasks = nullptr;
  TokenCount count;
  Lanes lanes;
  // Task i's result goes to (*results)[first_result + i]. A graph thus serves each of the steps in flight.
  ScoredToken* const* results = nullptr;
  int first_result = 0;
};

void sample(const SampleArgs& args, cudaStream_t stream);

}  // namespace headrace::cuda
