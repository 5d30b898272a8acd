// Two blocks that form a cluster, and load the weights of neighbouring tiles once for both. That saves a third of the
// reads from the L2 cache, and so power, which is what limits the clock under large products.
#pragma once

#include "backend/cuda/runtime/hopper.cuh"

namespace headrace::cuda::wide {

inline constexpr int kPairBlocks = 2;

__device__ inline int place_in_pair() { return static_cast<int>(blockIdx.x % kPairBlocks); }

__device__ inline void synchronize_pair() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// As tma_load(), to the same place and barrier in both blocks.
__device__ inline void tma_load_for_pair(void* to, const CUtensorMap& map, Mbarrier& barrier, int2 at) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "h"(uint16_t{0b11})
      : "memory");
}

// Where a warp meets the same warp of the other block, in shared memory.
class Meeting {
 public:
  __device__ void init() {
    for (Mbarrier& barrier : delivered_) barrier.init(1);
  }

  // Waits for the other warp's call with the same `count`, which rises by one from 0, and returns its word.
  __device__ int exchange(int word, uint32_t count) {
    const uint32_t slot = count % kSlots;
    if (elect_one()) {
      delivered_[slot].arrive_expecting(sizeof(word));
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                       in_other_block(&words_[slot])),
                   "r"(word), "r"(in_other_block(&delivered_[slot]))
                   : "memory");
    }
    delivered_[slot].wait(count / kSlots % 2);
    const int other = words_[slot];
    __syncwarp();
    return other;
  }

 private:
  static constexpr int kSlots = 2;  // One warp may be a meeting ahead.

  __device__ static uint32_t in_other_block(const void* pointer) {
    uint32_t address = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(1 - place_in_pair()));
    return address;
  }

  Mbarrier delivered_[kSlots];
  int words_[kSlots];
};

}  // namespace headrace::cuda::wide
