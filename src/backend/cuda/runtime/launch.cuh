// Programmatic dependent launch: every kernel of a step may start while the kernels before it still run.
//
// A kernel calls let_next_kernel_start() early, loads what is constant during the step (weights, the step's rows,
// caches as earlier steps left them), and calls wait_for_earlier_kernels() before it reads anything else or writes
// anything at all. A grid must not end without having waited, or the next one's wait would not cover the kernels
// before it. What earlier kernels wrote must not be read through __ldg or a const __restrict__ pointer, because such
// loads may be moved ahead of the wait.
//
// A kernel that waits before it lets the next one start is a fence: all that was written before it counts as constant
// after it. That is how a kernel can write the rows of a pass, and how a pass can read what the last one cached.
#pragma once

#include <cuda_runtime.h>

#include <source_location>

#include "backend/cuda/runtime/check.h"

namespace headrace::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
__device__ inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// For what an earlier kernel of the step is known to have finished writing, before this kernel's own wait.
template <typename T>
__device__ inline T load_from_l2(const T* source) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  uint32_t bits;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(bits) : "l"(source) : "memory");
  return reinterpret_cast<const T&>(bits);
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // Blocks along x.
  std::source_location where = std::source_location::current();
};

// An empty grid launches nothing.
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (shape.shared_bytes > 32 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes), shape.where);
  }
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes,
                                  stream,     attributes,  shape.cluster > 1 ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), shape.where);
}

}  // namespace headrace::cuda
