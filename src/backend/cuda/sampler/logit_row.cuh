// One row of logits, spread over the shared memory of a cluster of blocks, and reductions over all of it.
#pragma once

#include <cooperative_groups.h>

#include "backend/cuda/runtime/hopper.cuh"
#include "backend/cuda/runtime/math.cuh"
#include "core/ids.h"
#include "core/portable.h"

namespace headrace::cuda {

// Every thread of the cluster calls each method, and gets the same result.
class LogitRow {
 public:
  static constexpr int kBlocks = 8;
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWordBits = 32;

  // The tokens that one block holds: whole words of a mask.
  HEADRACE_PORTABLE static int slice_size(int vocabulary) { return round_up(ceil_div(vocabulary, kBlocks), kWordBits); }

  // `slice` is slice_size(vocabulary) floats of shared memory.
  __device__ LogitRow(float* slice, int vocabulary)
      : slice_(slice),
        first_(blockIdx.x * slice_size(vocabulary)),
        count_(min(slice_size(vocabulary), vocabulary - first_)) {}

  __device__ void load(const float* logits) {
    for (int i = 4 * threadIdx.x; i < count_; i += 4 * kThreads) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(slice_ + i)),
                   "l"(logits + first_ + i)
                   : "memory");
    }
    wait_for_copies();
    __syncthreads();
  }

  // logit = change(token, logit), for all tokens.
  template <typename Change>
  __device__ void transform(const Change& change) {
    for (int i = threadIdx.x; i < count_; i += kThreads) slice_[i] = change(first_ + i, slice_[i]);
    __syncthreads();
  }

  // logit += bias, for the `count` tokens that entry(i) gives as BiasedToken.
  template <typename Entry>
  __device__ void add_biases(int count, const Entry& entry) {
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const auto [token, bias] = entry(i);
      if (token >= first_ && token < first_ + count_) atomicAdd(slice_ + (token - first_), bias);
    }
    __syncthreads();
  }

  // logit = -inf, for the tokens whose bit is clear. Lanes go through their words at different bits, and so banks.
  __device__ void apply_mask(const uint32_t* mask) {
    for (int word = threadIdx.x; word * kWordBits < count_; word += kThreads) {
      const uint32_t bits = mask[first_ / kWordBits + word];
#pragma unroll 8
      for (int i = 0; i < kWordBits; ++i) {
        const unsigned bit = (threadIdx.x + i) % kWordBits;
        if ((bits >> bit & 1) == 0) slice_[word * kWordBits + bit] = -INFINITY;
      }
    }
    __syncthreads();
  }

  // Joins map(token, logit) over all tokens, in a fixed order. Value{} is the identity of Value's commutative `join`.
  template <typename Map>
  __device__ auto reduce(const Map& map) {
    using Value = decltype(map(Token{}, 0.0F));
    Value value{};
#pragma unroll 4
    for (int i = threadIdx.x; i < count_; i += kThreads) value = join(value, map(first_ + i, slice_[i]));

    // Rounds alternate between two sets of slots, so that one barrier for each is enough.
    Slot* slots = slots_of_round(round_++ % 2);
    const auto cluster = cooperative_groups::this_cluster();
    const int lane = threadIdx.x % kWarpSize;
    value = join_lanes(value);
    if (lane < kBlocks) {
      Slot* slot = cluster.map_shared_rank(&slots[blockIdx.x * kWarps + threadIdx.x / kWarpSize], lane);
      *reinterpret_cast<Value*>(slot) = value;
    }
    cluster.sync();
    value = {};
    for (int i = lane; i < kBlocks * kWarps; i += kWarpSize)
      value = join(value, reinterpret_cast<const Value&>(slots[i]));
    return join_lanes(value);
  }

 private:
  using Slot = uint4;

  __device__ static Slot* slots_of_round(int parity) {
    __shared__ Slot slots[2][kBlocks * kWarps];
    return slots[parity];
  }

  template <typename Value>
  __device__ static Value join_lanes(Value value) {
    static_assert(sizeof(Value) <= sizeof(Slot));
    const auto warp = cooperative_groups::tiled_partition<kWarpSize>(cooperative_groups::this_thread_block());
#pragma unroll
    for (int offset = kWarpSize / 2; offset > 0; offset /= 2) value = join(value, warp.shfl_xor(value, offset));
    return value;
  }

  float* slice_;
  int first_;
  int count_;
  int round_ = 0;
};

}  // namespace headrace::cuda
