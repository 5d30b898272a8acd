#pragma once

#include <cuda_runtime_api.h>

#include <source_location>

namespace headrace::cuda {

// Throws a std::runtime_error that names the error and the place.
[[noreturn]] void throw_cuda_error(cudaError_t error, std::source_location where);

inline void check(cudaError_t status, std::source_location where = std::source_location::current()) {
  if (status != cudaSuccess) [[unlikely]] {
    throw_cuda_error(status, where);
  }
}

// Of the current device. A machine without one can still plan memory, and does so for an H100.
int multiprocessor_count();

}  // namespace headrace::cuda
