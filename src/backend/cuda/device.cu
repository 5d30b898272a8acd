#include <algorithm>
#include <string>

#include "backend/cuda/device.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/runtime/launch.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace {

// For the context, the kernels' code, the graphs and the loader's staging buffers.
constexpr int64_t kDriverBytes = int64_t{1} << 30;

// Dense multiply-adds of one Hopper multiprocessor in a cycle; twice as many in FP8.
constexpr double kBf16MultiplyAdds = 2048;

constexpr int kReadThreads = 256;
constexpr int kReadsPerThread = 4;
constexpr size_t kReadBlockBytes = sizeof(uint4) * kReadThreads * kReadsPerThread;

__device__ uint32_t read_sink;

__global__ void read_kernel(const uint4* memory) {
  wait_for_earlier_kernels();
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 piece = __ldcs(memory + (size_t{blockIdx.x} * kReadsPerThread + i) * kReadThreads + threadIdx.x);
    bits ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
  }
  if (bits == 0x9E3779B9U) read_sink = bits;  // Keeps the loads.
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, current_gpu()));
  return value;
}

}  // namespace

std::optional<std::string> why_no_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return std::nullopt;
  if (status == cudaErrorInsufficientDriver) return "there is no NVIDIA driver, or it is older than CUDA 13 needs";
  return cudaGetErrorString(status);
}

int current_gpu() {
  int index = 0;
  check(cudaGetDevice(&index));
  return index;
}

void use_gpu(int index) { check(cudaSetDevice(index)); }

std::string supported_gpu_name() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, current_gpu()));
  const std::string name = properties.name;
  if (properties.major != 9) {
    throw SetupError(name + " has compute capability " + std::to_string(properties.major) + "." +
                     std::to_string(properties.minor) +
                     ", and the GPU kernels need Hopper (9.0: H100, H200, GH200); use --device cpu");
  }
  return name;
}

int64_t available_bytes(double utilization, int ranks) {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return std::max<int64_t>(
      0, std::min(static_cast<int64_t>(free), static_cast<int64_t>(total * utilization)) / ranks - kDriverBytes);
}

HardwareLimits measure_hardware(std::span<const std::byte> memory, cudaStream_t stream) {
  const size_t blocks = std::min(memory.size(), size_t{8} << 30) / kReadBlockBytes;
  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  float fastest_ms = INFINITY;
  for (int attempt = 0; attempt < 5; ++attempt) {
    check(cudaEventRecord(start.get(), stream));
    launch(read_kernel, {dim3(blocks), dim3(kReadThreads)}, stream, reinterpret_cast<const uint4*>(memory.data()));
    check(cudaEventRecord(stop.get(), stream));
    check(cudaEventSynchronize(stop.get()));
    float ms = 0;
    check(cudaEventElapsedTime(&ms, start.get(), stop.get()));
    fastest_ms = std::min(fastest_ms, ms);
  }
  const double bf16_flops = 2 * kBf16MultiplyAdds * multiprocessor_count() * 1e3 * attribute(cudaDevAttrClockRate);
  return {blocks * kReadBlockBytes * 1e3 / fastest_ms, bf16_flops, 2 * bf16_flops};
}

}  // namespace headrace::cuda
