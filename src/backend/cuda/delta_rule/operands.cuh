// Where the bare operations find one head of one token.
#pragma once

#include "backend/cuda/delta_rule/numerics.cuh"

namespace headrace::cuda::delta_rule {

__device__ inline const uint16_t* token_of(TokenArray<const void> array, int token) {
  return static_cast<const uint16_t*>(array.data) + token * array.stride;
}

// kHeadSize values, except that a decay may be a single one.
__device__ inline const uint16_t* part_of(const Operation& operation, Part part, int token, int head) {
  if (part == kDecay)
    return token_of(operation.decay.input, token) + head * (operation.decay.per_channel ? kHeadSize : 1);
  if (part == kValue) return token_of(operation.value, token) + head * kHeadSize;
  const int key_head = head / (operation.heads / operation.key_heads);
  return token_of(part == kQuery ? operation.query : operation.key, token) + key_head * kHeadSize;
}

__device__ inline const uint16_t* beta_of(const Operation& operation, int token, int head) {
  return token_of(operation.beta, token) + head;
}

__device__ inline uint16_t* output_of(const Operation& operation, int token, int head) {
  return static_cast<uint16_t*>(operation.out.data) + token * operation.out.stride + head * kHeadSize;
}

__device__ inline float widen_beta(const Operation& operation, uint32_t bits) {
  const float beta = unpack(bits, operation.type).x;
  return operation.beta_is_logit ? fast_sigmoid(beta) : beta;
}

__device__ inline float decay_bias(const Operation& operation, int head, int channel) {
  const Decay& decay = operation.decay;
  if (decay.bias == nullptr) return 0;
  const int index = decay.per_channel ? head * kHeadSize + channel : head;
  if (decay.bias_type == Type::kFloat32) return static_cast<const float*>(decay.bias)[index];
  return unpack(static_cast<const uint16_t*>(decay.bias)[index], decay.bias_type).x;
}

}  // namespace headrace::cuda::delta_rule
