// The Hopper instructions that only the delta rule's kernels use.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/wgmma.cuh"

namespace headrace::cuda::delta_rule {

template <typename T>
__device__ inline T& dynamic_shared() {
  extern __shared__ __align__(1024) uint4 dynamic_shared_memory[];
  return *reinterpret_cast<T*>(dynamic_shared_memory);
}

// The address and the size are multiples of 16.
__device__ inline void prefetch_to_l2(const void* pointer, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
}

// From global to shared memory, in the background; or zeros, without a read. The whole line is brought into L2.
__device__ inline void start_copy(uint4& to, const void* from, bool zeros = false) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(&to)), "l"(from),
               "r"(zeros ? 0 : 16)
               : "memory");
}

// Transposes the 8 x 8 matrix of which each quad holds a row, two 16-bit elements to a lane.
__device__ inline uint32_t transpose_8x8(uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// From global to shared memory, in the background. The addresses and the size are multiples of 16.
__device__ inline void bulk_copy(void* to, const void* from, uint32_t bytes, Mbarrier& barrier,
                                 CachePolicy policy = CachePolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

template <typename T>
__device__ inline void bulk_copy(T& to, const T& from, Mbarrier& barrier) {
  bulk_copy(&to, &from, sizeof(T), barrier);
}

// From shared to global memory, in the background. Those who wrote the source call publish_to_bulk_stores(), and then
// synchronise with the caller.
__device__ inline void bulk_store(void* to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

__device__ inline void publish_to_bulk_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Until this thread's bulk stores have read their sources.
__device__ inline void wait_for_bulk_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The two halves of a barrier over the cluster, which publishes new Mbarriers but no other writes.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores into the `to` of the cluster's block `rank`, and counts the bytes on that block's `barrier`.
__device__ inline void send(int rank, float& to, float value, Mbarrier& barrier) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [barrier]; }" ::"r"(
          shared_address(&to)),
      "r"(barrier.address()), "r"(rank), "f"(value)
      : "memory");
}

// The unit of a warpgroup product's B operand: 8 rows of 32 BF16 values, in the 64-byte swizzle. In shared memory it
// must start at a multiple of its size.
class OperandBlock {
 public:
  __device__ uint4& at(int row, int piece) { return pieces_[row][piece ^ (row / 2)]; }

  // For the operand that starts here. The next block has its next 8 rows, which go on `stride` bytes later.
  __device__ SharedOperand describe(uint32_t stride) const {
    constexpr uint64_t kSwizzle64 = uint64_t{2} << 62;
    return {(shared_address(this) & 0x3FFFF) >> 4 | stride >> 4 << 16 | sizeof(OperandBlock) >> 4 << 32 | kSwizzle64};
  }

 private:
  uint4 pieces_[8][4];
};

// Accumulator tiles of 16 x 8, as wgmma.cuh takes them.
template <int kTiles>
__device__ inline auto& flat(float (&tiles)[kTiles][4]) {
  return reinterpret_cast<float (&)[4 * kTiles]>(tiles);
}

// What pin() is to accumulators, for an A fragment.
__device__ inline void pin_fragment(uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

}  // namespace headrace::cuda::delta_rule
