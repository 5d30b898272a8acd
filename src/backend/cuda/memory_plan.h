#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/backend.h"
#include "backend/cuda/program.h"
#include "backend/cuda/ranks/gpu_choice.h"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda {

// All of the back end's device memory, in one allocation.
struct MemoryPlan {
  Capacity capacity;
  DeviceMemory memory;
  std::span<std::byte> all;
  std::span<std::byte> scratch;
  std::span<uint32_t> masks;
  Arena staging;  // For PageCopier.
  Arena arena;
  Program program;
};

MemoryNeeds measure_memory(const Model& model, const BackendOptions& options, const StepGeometry& geometry);

// Lays everything out twice, without memory to learn the sizes and then with it, and loads the weights. Throws a
// SetupError for a model that the device cannot run or hold. The program points to `exchange`.
MemoryPlan plan_memory(const Model& model, const BackendOptions& options, const StepGeometry& geometry,
                       const GpuChoice& gpu, Exchange& exchange);

}  // namespace headrace::cuda
