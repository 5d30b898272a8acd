// Attention residuals, as headrace::ResidualMix describes them.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

inline constexpr int kMaxSavedResiduals = 31;

struct MixSite {
  const float* score = nullptr;  // [hidden], with the norm's weight multiplied in.
  float epsilon = 0;
  int saved = 0;  // How many vectors the list holds before this site.
  bool saves = false;
};

struct MixMemory {
  int hidden = 0;
  PerToken<float> residual;
  PerToken<float> saved;  // Each token's vectors, one after another.
  PerToken<float> mixed;
};

// Forms `mixed`, and then saves the stream and clears it if the site says so.
void mix_residuals(const MixSite& site, const MixMemory& memory, TokenCount tokens, cudaStream_t stream);

}  // namespace headrace::cuda
