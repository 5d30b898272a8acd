#include "ops/argument.h"
#include "ops/gpu.h"

namespace headrace::ops {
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

}  // namespace headrace::ops
