// The small kernels at the two ends of a pass.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"
#include "backend/cuda/step_buffer.h"

namespace headrace::cuda {

// Starts the residual stream. A decoding row takes its lane's last token.
void embed(const Matrix& table, const StepArrays& step, const StepShape& shape, const Token* last_tokens,
           PerToken<float> residual, cudaStream_t stream);

// selected[i] = residual[tasks[i].source], for i below `count`.
void select_sources(const SampleTask* tasks, int count, int hidden, PerToken<const float> residual,
                    PerToken<float> selected, cudaStream_t stream);

// Sends the header's counters to the host.
void publish_counters(const StepHeader* header, cudaStream_t stream);

}  // namespace headrace::cuda
