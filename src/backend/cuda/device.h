// The GPU itself: whether it is there, what it holds, and how fast it is.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "backend/backend.h"

namespace headrace::cuda {

std::optional<std::string> why_no_gpu();

// Each thread has a current GPU, at first number 0, to which all that follows applies.
int current_gpu();
void use_gpu(int index);

// Throws a SetupError if the kernels were not built for this GPU.
std::string supported_gpu_name();

// What this process may still take, if so many `ranks` are to use at most `utilization` of the GPU's memory.
int64_t available_bytes(double utilization, int ranks);

// Times the reading of `memory`, which is on the device.
HardwareLimits measure_hardware(std::span<const std::byte> memory, cudaStream_t stream);

}  // namespace headrace::cuda
