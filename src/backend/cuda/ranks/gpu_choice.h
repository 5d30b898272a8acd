#pragma once

#include "backend/backend.h"

namespace headrace::cuda {

struct GpuChoice {
  int index = 0;            // Among those that this process sees.
  int ranks = 1;            // That use it.
  bool any_shared = false;  // Whether some GPU of the server has several ranks.
};

// Gives the ranks of a host its GPUs in order, and makes this rank's the thread's current one. All ranks call it
// together. Throws a SetupError if two get the same, unless HEADRACE_SHARE_GPUS is 1.
GpuChoice choose_gpu(const RankPlace& place, const BackendOptions& options);

}  // namespace headrace::cuda
