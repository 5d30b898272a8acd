#include "ops/gpu.h"

#include <fmt/format.h>

#include <array>
#include <mutex>

#include "ops/argument.h"

#if HEADRACE_CUDA
#include "backend/cuda/delta_rule/pool.h"
#include "backend/cuda/runtime/check.h"
#endif

namespace headrace::ops {

#if HEADRACE_CUDA

namespace {

constexpr int kHopper = 9;

// A launch sets its kernel's limit of shared memory on the device, which another thread must not lower in between.
std::mutex& launch_turn(int device) {
  static std::array<std::mutex, 16> turns;
  return turns[device % turns.size()];
}

// Makes a device current for one thread's launches, and gives the caller its own back.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : turn_(launch_turn(device)), device_(device) {
    int major = 0;
    const cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (status != cudaSuccess || major != kHopper) {
      refuse("initial_state",
             fmt::format("is on cuda:{}, which cannot be used: {}", device,
                         status != cudaSuccess ? cudaGetErrorString(status) : "the kernels need a Hopper GPU"));
    }
    cuda::check(cudaGetDevice(&callers_));
    if (callers_ != device_) cuda::check(cudaSetDevice(device_));
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (callers_ != device_) cudaSetDevice(callers_);
  }

 private:
  std::lock_guard<std::mutex> turn_;
  int device_;
  int callers_ = 0;
};

}  // namespace

void decode_on_gpu(const Decode& decode, int device, Stream stream) {
  const DeviceScope scope(device);
  cuda::delta_rule::decode(decode.operation, decode.token_states, stream);
}

int64_t gpu_workspace_bytes(const Prefill& prefill) {
  const auto& [operation, snapshots] = prefill;
  return static_cast<int64_t>(cuda::delta_rule::prefill_workspace_bytes(operation.heads, operation.batch.rows,
                                                                        operation.batch.tokens, snapshots.count));
}

void prefill_on_gpu(const Prefill& prefill, void* workspace, int device, Stream stream) {
  const DeviceScope scope(device);
  cuda::delta_rule::prefill(prefill.operation, prefill.snapshots, workspace, stream);
}

#else

namespace {

[[noreturn]] void refuse_gpu() {
  refuse("initial_state", "is on a GPU, but Headrace was built without CUDA; build it where nvcc 13 is installed");
}

}  // namespace

void decode_on_gpu(const Decode& /*decode*/, int /*device*/, Stream /*stream*/) { refuse_gpu(); }
int64_t gpu_workspace_bytes(const Prefill& /*prefill*/) { refuse_gpu(); }
void prefill_on_gpu(const Prefill& /*prefill*/, void* /*workspace*/, int /*device*/, Stream /*stream*/) {
  refuse_gpu();
}

#endif

}  // namespace headrace::ops
