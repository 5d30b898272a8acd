// What decoding and prefill share: where a head's data lies, and the arithmetic of one channel.
#pragma once

#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/runtime/math.cuh"
#include "blocks/blocks.h"

namespace headrace::cuda::delta_rule {

inline constexpr int kHeadSize = DeltaRule::kHeadSize;
inline constexpr int kWindowTokens = DeltaRule::kFilterTaps - 1;

// The convolved parts, in the order of the projection, the filters and the window.
enum Part { kQuery, kKey, kValue, kParts };

// Where things start in a token's projection.
struct Columns {
  int heads;

  __device__ int of(int part, int head) const { return (part * heads + head) * kHeadSize; }
  __device__ int convolved() const { return kParts * heads * kHeadSize; }
  __device__ int decay_down() const { return convolved(); }
  __device__ int gate_down() const { return convolved() + kHeadSize; }
  __device__ int beta(int head) const { return convolved() + 2 * kHeadSize + head; }
};

// This block's page in a row's read or write slot. It is null where there is no state.
class StatePage {
 public:
  __device__ StatePage(const DeltaRuleArgs& args, const Rows& rows, int slot)
      : base_(slot == DeviceRow::kNoState ? nullptr : args.arena.at<float>(rows.pages[slot + args.state_index])),
        heads_(args.heads) {}

  __device__ explicit operator bool() const { return base_ != nullptr; }

  // [value][key]
  __device__ float* state(int head) const { return base_ + head * kHeadSize * kHeadSize; }

  // An earlier token's inputs to the convolution, laid out as in its projection. Token 0 is the oldest.
  __device__ bf16* window(int token) const {
    return reinterpret_cast<bf16*>(state(heads_)) + token * Columns{heads_}.convolved();
  }

 private:
  float* base_;
  int heads_;
};

// One instruction each: the library's forms spend three more on subnormal numbers.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline constexpr float kLog2E = 1.44269504F;

__device__ inline float fast_sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp2(-kLog2E * x)); }

__device__ inline float decay_rate(const DeltaRuleArgs& args, int head) {
  return fast_exp2(kLog2E * args.decay_log_rate[head]);
}

// exp(-rate * softplus(x)), in [0, 1]. The logarithm's error is absolute, which would swamp the slowest decays, so
// those take its series.
__device__ inline float decay_factor(float x, float rate) {
  const float small = fast_exp2(-fabsf(kLog2E * x));
  const float tail = small < 0x1p-8F ? small * (kLog2E - 0.5F * kLog2E * small) : fast_log2(1.0F + small);
  return fast_exp2(-rate * (fmaxf(kLog2E * x, 0.0F) + tail));
}

// What normalises a key or a query, given the sum of its squares.
__device__ inline float key_scale(float squares) { return fast_rsqrt(squares + 1e-6F); }
__device__ inline float query_scale(float squares) { return fast_rsqrt((squares + 1e-6F) * kHeadSize); }

// A quarter of a low-rank vector, or of a row of its up projection: what one lane of a quad gives to the tensor core.
// The order of the terms of a dot product is free, so each lane takes whole 16-byte pieces.
struct RankFragment {
  static constexpr int kPieces = 4;

  uint4 pieces[kPieces];

  __device__ static RankFragment load(const bf16* vector) {
    RankFragment fragment;
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      fragment.pieces[i] = reinterpret_cast<const uint4*>(vector)[4 * i + threadIdx.x % 4];
    return fragment;
  }
};

}  // namespace headrace::cuda::delta_rule
