// The kernel that turns logits into tokens and logprobs, as backend/sampling.h defines them. It changes no lane.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/cuda/runtime/views.h"
#include "backend/cuda/sampler/lanes.h"

namespace headrace::cuda {

// What to do with one row of logits.
struct SampleTask {
  enum class Kind : uint8_t { kIdle, kScore, kDraw, kDraft };

  int source = 0;  // The token whose logits these are.
  Kind kind = Kind::kIdle;
  bool scores = false;  // Whether to report logprobs.
  uint8_t top_count = 0;
  uint8_t earlier_drafts = 0;  // How many of the tokens up to the source are drafts.
  Lane lane{};
  int position = 0;                // Where the drawn token will stand.
  Token given = 0;                 // For kScore.
  const uint32_t* mask = nullptr;  // Optional.
  ScoredToken* result = nullptr;   // In host memory. Optional for kDraft.
};

struct SampleArgs {
  PerToken<const float> logits;        // Each row is padded to a multiple of 4.
  int vocabulary = 0;                  // Logits in a row.
  const Token* head_tokens = nullptr;  // For kDraft: the token of each logit, if that is not its number.
  const SampleTask* tasks = nullptr;
  TokenCount count;
  Lanes lanes;

  // These are indexed by source. Only kDraw uses the last two.
  Token* drawn = nullptr;
  const Token* inputs = nullptr;
  bool* stops = nullptr;  // Whether the drawn token stops the lane.
};

void sample(const SampleArgs& args, cudaStream_t stream);

}  // namespace headrace::cuda
