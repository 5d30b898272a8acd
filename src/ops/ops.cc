#include "headrace/ops.h"

#include <algorithm>
#include <mutex>
#include <span>

#include "backend/cpu/delta_rule/delta_rule.h"
#include "backend/cpu/machine.h"
#include "ops/argument.h"
#include "ops/gpu.h"
#include "ops/lower.h"
#include "ops/ring.h"

namespace headrace::ops {
namespace {

// Callers take turns with one pool of threads. It is never destroyed: the child of a fork, which does the work alone,
// would wait at exit for threads that it does not have.
class CpuTurn {
 public:
  cpu::ThreadPool& threads() {
    static auto* const pool = new cpu::ThreadPool(cpu::usable_threads());
    return *pool;
  }

 private:
  static inline std::mutex turn;
  std::lock_guard<std::mutex> lock_{turn};
};

void run(const Decode& decode, int device, Stream stream) {
  if (decode.operation.batch.rows == 0) return;
  if (device != kCpu) return decode_on_gpu(decode, device, stream);
  cpu::delta_rule::decode(decode.operation, decode.token_states, CpuTurn().threads());
}

}  // namespace

Tensor contiguous(void* data, Type type, std::initializer_list<int64_t> shape, int device) {
  if (shape.size() > kMaxRank) refuse("shape", "has more than 5 dimensions");
  Tensor tensor{data, type, device, static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  int64_t stride = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.strides[i] = stride;
    stride *= tensor.shape[i];
  }
  return tensor;
}

void decode(const Tokens& tokens, const States& states, const TokenStates& token_states, Stream stream) {
  run(lower_decode(tokens, states, token_states), states.initial_state.device, stream);
}

void prefill(const Tokens& tokens, const States& states, const Tensor& workspace, const Snapshots& snapshots,
             Stream stream) {
  const Prefill lowered = lower_prefill(tokens, states, snapshots);
  const int device = states.initial_state.device;
  if (lowered.operation.batch.rows == 0) return;
  if (device == kCpu) return cpu::delta_rule::prefill(lowered.operation, lowered.snapshots, CpuTurn().threads());
  prefill_on_gpu(lowered, lower_workspace(workspace, gpu_workspace_bytes(lowered), device), device, stream);
}

int64_t prefill_workspace_bytes(const Tokens& tokens, const States& states, const Snapshots& snapshots) {
  const Prefill lowered = lower_prefill(tokens, states, snapshots);
  return states.initial_state.device == kCpu ? 0 : gpu_workspace_bytes(lowered);
}

void flush(const States& states, Stream stream) { run(lower_flush(states), states.initial_state.device, stream); }

int64_t ring_bytes(int64_t value_heads) { return value_heads * int64_t{sizeof(delta_rule::Ring)}; }

std::vector<std::byte> new_ring(int64_t value_heads) {
  const auto head = std::as_bytes(std::span(&neutral_ring(), 1));
  std::vector<std::byte> bytes;
  for (int64_t i = 0; i < value_heads; ++i) bytes.append_range(head);
  return bytes;
}

}  // namespace headrace::ops
