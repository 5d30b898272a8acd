#include "backend/cuda/runtime/check.h"

#include <fmt/format.h>

#include <stdexcept>

namespace headrace::cuda {

void throw_cuda_error(cudaError_t error, std::source_location where) {
  throw std::runtime_error(
      fmt::format("CUDA error at {}:{}: {}", where.file_name(), where.line(), cudaGetErrorString(error)));
}

int multiprocessor_count() {
  static const int count = [] {
    constexpr int kOfAnH100 = 132;
    if (int devices = 0; cudaGetDeviceCount(&devices) != cudaSuccess) return kOfAnH100;
    int device = 0;
    int value = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&value, cudaDevAttrMultiProcessorCount, device));
    return value;
  }();
  return count;
}

}  // namespace headrace::cuda
