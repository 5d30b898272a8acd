// What the tests and benchmarks of kernels share.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

inline bool has_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

template <typename T>
class DeviceArray {
 public:
  // Starts as NaN, so that a read of what nothing wrote shows.
  explicit DeviceArray(size_t count) : memory_(allocate_device(count * sizeof(T))), count_(count) { fill_bytes(0xFF); }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) { upload(values); }

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  size_t size() const { return count_; }

  void fill_bytes(int byte) { check(cudaMemset(data(), byte, count_ * sizeof(T))); }

  void upload(std::span<const T> values, size_t first = 0) {
    check(cudaMemcpy(data() + first, values.data(), values.size_bytes(), cudaMemcpyHostToDevice));
  }

  std::vector<T> download() const { return download(0, count_); }

  std::vector<T> download(size_t first, size_t count) const {
    std::vector<T> values(count);
    check(cudaMemcpy(values.data(), data() + first, count * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  DeviceMemory memory_;
  size_t count_;
};

// Uniform in center +- spread.
template <typename T>
std::vector<T> random_vector(size_t count, uint64_t seed, float spread = 1, float center = 0) {
  const RandomValues random{random_bits(seed, 0), center, spread};
  std::vector<T> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = T(random[i]);
  return values;
}

// |actual - expected| / |expected| over whole vectors; NaN if any value is.
template <typename Actual, typename Expected>
double relative_error(const Actual& actual, const Expected& expected) {
  double error = actual.size() == expected.size() ? 0 : NAN;
  double norm = 0;
  for (size_t i = 0; i < expected.size() && i < actual.size(); ++i) {
    const double want = static_cast<float>(expected[i]);
    const double difference = static_cast<float>(actual[i]) - want;
    error += difference * difference;
    norm += want * want;
  }
  return std::sqrt(error / norm);
}

// The mean time of `run(stream, i)` for i below `repeats`, in microseconds, replayed from a graph.
template <typename Run>
double time_in_graph(int repeats, const Run& run) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < repeats; ++i) run(stream, i);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphLaunch(executable, stream));
  check(cudaEventRecord(start, stream));
  check(cudaGraphLaunch(executable, stream));
  check(cudaEventRecord(stop, stream));
  check(cudaEventSynchronize(stop));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start, stop));
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  cudaStreamDestroy(stream);
  return 1e3 * milliseconds / repeats;
}

}  // namespace headrace::cuda
