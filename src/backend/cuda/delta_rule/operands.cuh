// Where the bare operations find one head of one token.
#pragma once

#include "backend/cuda/delta_rule/numerics.cuh"

namespace headrace::cuda::delta_rule {

// Batch::row(), with all of its loads in flight at once.
__device__ inline Row load_row(const Batch& batch, const Pool& pool, int index) {
  const Indices arrays[] = {batch.starts, batch.starts, batch.read, batch.write, batch.positions};
  int2 words[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const int* entry = static_cast<const int*>(arrays[i].data) + (index + (i == 1 ? 1 : 0)) * (arrays[i].wide ? 2 : 1);
    words[i] = {arrays[i] ? entry[0] : 0, arrays[i] && arrays[i].wide ? entry[1] : 0};
  }
  const int has_state = batch.has_state != nullptr ? batch.has_state[index] : 1;
  const auto entry = [&](int i) {
    return arrays[i].wide ? int64_t{words[i].y} << 32 | static_cast<uint32_t>(words[i].x) : words[i].x;
  };
  return batch.row(pool, index, {entry(0), entry(1), entry(2), entry(3), entry(4), has_state != 0});
}

// One head's values in a TokenArray.
struct Strided {
  const uint16_t* first;
  int64_t stride;

  __device__ static Strided of(TokenArray<const void> array, int offset) {
    return {static_cast<const uint16_t*>(array.data) + offset, array.stride};
  }

  __device__ const uint16_t* operator[](int token) const { return in_global(first + token * stride); }
};

// kHeadSize values a token, except that a decay may be a single one.
__device__ inline Strided part_of(const Operation& operation, Part part, int head) {
  if (part == kDecay) return Strided::of(operation.decay.input, head * (operation.decay.per_channel ? kHeadSize : 1));
  if (part == kValue) return Strided::of(operation.value, head * kHeadSize);
  const int key_head = key_head_of(head, operation.heads, operation.key_heads);
  return Strided::of(part == kQuery ? operation.query : operation.key, key_head * kHeadSize);
}

__device__ inline uint16_t* output_of(const Operation& operation, int token, int head) {
  return static_cast<uint16_t*>(operation.out.data) + token * operation.out.stride + head * kHeadSize;
}

__device__ inline float widen_beta(const Operation& operation, uint32_t bits) {
  const float beta = unpack(bits, operation.type).x;
  return operation.beta_is_logit ? sigmoid(beta) : beta;
}

// In two steps, so that the load can be in flight beside others. Each type has its own register, or the load that is
// skipped would still wait for the other.
class DecayBias {
 public:
  __device__ DecayBias(const Decay& decay, int head, int channel) {
    const int index = decay.per_channel ? head * kHeadSize + channel : head;
    const bool is_wide = decay.bias_type == Type::kFloat32;
    if (decay.bias != nullptr && is_wide) wide_ = static_cast<const float*>(decay.bias)[index];
    if (decay.bias != nullptr && !is_wide) narrow_ = static_cast<const uint16_t*>(decay.bias)[index];
  }

  __device__ float widen(const Decay& decay) const { return wide_ + unpack(narrow_, decay.bias_type).x; }

 private:
  float wide_ = 0;
  uint32_t narrow_ = 0;
};

}  // namespace headrace::cuda::delta_rule
