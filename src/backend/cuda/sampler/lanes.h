#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/sampler/sample.h"

namespace headrace::cuda {

Lanes carve_lanes(Carver& carver, int count, int vocabulary);

// Queues the copies that make `lane` sample as Backend::bind describes.
void bind_lane(const Lanes& lanes, Lane lane, const Sampling& sampling, std::span<const Token> prompt,
               std::span<const Token> output, cudaStream_t stream);

}  // namespace headrace::cuda
