// What the engine's fused mixers share: where a head's data lies in a token's projection and in a page.
#pragma once

#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/delta_rule/numerics.cuh"
#include "delta_rule/page.h"

namespace headrace::cuda::delta_rule {

inline constexpr int kEarlierTokens = kFilterTaps - 1;

HEADRACE_PORTABLE StateLayout page_layout() { return {Type::kFloat32, kStateValues}; }
__device__ inline Normalizer mixer_normalizer() { return {true, 0.0883883476F}; }  // 1 / sqrt(kHeadSize)

// Where things start in a token's projection.
class Columns {
 public:
  __device__ Columns(const DeltaRuleArgs& args, int head) : args_(args), head_(head) {}

  __device__ int of(int part) const {
    return (part * args_.key_heads + (part == kValue ? head_ : key_head_of(head_, args_.heads, args_.key_heads))) *
           kHeadSize;
  }

  // The low-rank vector, or else the head's own values.
  __device__ int gate() const { return gates() + (args_.gate_up != nullptr ? 0 : head_ * kHeadSize); }
  __device__ int decay() const { return decays() + (args_.decay_up != nullptr ? 0 : head_); }

  __device__ int beta() const {
    return decays() + (args_.decay_up != nullptr ? kHeadSize : round_up(args_.heads, int{kScaleBlock})) + head_;
  }

 private:
  __device__ int gates() const { return PageLayout{args_.heads, args_.key_heads}.window_channels(); }
  __device__ int decays() const { return gates() + (args_.gate_up != nullptr ? 1 : args_.heads) * kHeadSize; }

  const DeltaRuleArgs& args_;
  int head_;
};

// This block's page of the state slot that starts at `list` in Rows::pages.
__device__ inline Slot mixer_slot(const DeltaRuleArgs& args, const Rows& rows, int list) {
  std::byte* page =
      list == DeviceRow::kNoState ? nullptr : args.arena.at<std::byte>(rows.pages[list + args.state_index]);
  return PageLayout{args.heads, args.key_heads}.slot(page);
}

// A row of the step, as a row of the pool that this block's pages are.
__device__ inline Row mixer_row(const DeltaRuleArgs& args, const Rows& rows, const DeviceRow& row) {
  if (row.token_count == 0) return {};
  return {true,
          row.first_token,
          row.token_count,
          row.position,
          mixer_slot(args, rows, row.read_state),
          mixer_slot(args, rows, row.write_state)};
}

// The inputs to the convolution of the token at this position, laid out as in its projection.
__device__ inline bf16* window_of(const DeltaRuleArgs& args, const Slot& slot, int position) {
  const PageLayout layout{args.heads, args.key_heads};
  return reinterpret_cast<bf16*>(in_global(slot.state) + layout.window_offset()) +
         window_row(position) * layout.window_channels();
}

__device__ inline float mixer_decay_bias(const DeltaRuleArgs& args, int head, int channel) {
  return args.decay_bias[args.decay_up != nullptr ? head * kHeadSize + channel : head];
}

__device__ inline float activate_gate(const DeltaRuleArgs& args, float x) {
  return sigmoid(x) * (args.silu_gate ? x : 1.0F);
}

// A quarter of a low-rank vector, or of a row of its up projection: what one lane of a quad gives to the tensor core.
// The order of the terms of a dot product is free, so each lane takes whole 16-byte pieces.
struct RankFragment {
  static constexpr int kPieces = 4;

  uint4 pieces[kPieces];

  __device__ static RankFragment load(const bf16* vector) {
    RankFragment fragment;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      fragment.pieces[i] = reinterpret_cast<const uint4*>(vector)[4 * i + threadIdx.x % 4];
    }
    return fragment;
  }
};

}  // namespace headrace::cuda::delta_rule
