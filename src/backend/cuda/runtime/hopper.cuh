// Hopper's asynchronous machinery: barriers in shared memory, tensor copies (TMA) and clusters. wgmma.cuh has the
// tensor cores.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/runtime/launch.cuh"

namespace headrace::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMaxSharedBytes = 227 * 1024;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where byte `column` of `row` lies in a tile of Swizzle::k128Bytes.
__device__ inline int swizzled_offset(int row, int column) { return row * 128 + (column ^ (row % 8 * 16)); }

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// The index of this thread's warp, in a form that the compiler knows to be uniform.
__device__ inline int uniform_warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
}

// A whole warpgroup moves to kCount registers a thread, a multiple of 8.
template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Barriers 1 to 15 of the block, for `threads` threads in whole warps.
__device__ inline void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier in shared memory. A phase ends when its arrivals and the bytes that they announced are all in.
class Mbarrier {
 public:
  // One thread initialises the barriers and calls publish(); then the block, or the cluster, synchronises.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ static void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's earlier copy_word_async calls have finished.
  __device__ void arrive_after_word_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of phase number n, given n % 2. On a fresh barrier, parity 1 passes at once.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// What the L2 cache should do with the lines that a copy touches.
enum class CachePolicy : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
  kEvictLast = 0x14F0000000000000,
};

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One thread copies the box at the given element coordinates, innermost first, to shared memory (128-byte aligned; 1024
// if swizzled). The barrier is credited with the whole box's bytes, even those past the array's edge.
__device__ inline void tma_load(void* to, const CUtensorMap& map, Mbarrier& barrier, int2 at,
                                CachePolicy policy = CachePolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ inline void tma_load(void* to, const CUtensorMap& map, Mbarrier& barrier, int3 at,
                                CachePolicy policy = CachePolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "r"(at.z), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ inline void tma_load(void* to, const CUtensorMap& map, Mbarrier& barrier, int4 at,
                                CachePolicy policy = CachePolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ inline void tma_load(void* to, const CUtensorMap& map, Mbarrier& barrier, const int (&at)[5],
                                CachePolicy policy = CachePolicy::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Starts to bring the box into the L2 cache.
__device__ inline void tma_prefetch(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

__device__ inline void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Until this thread's cp.async copies have landed.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace headrace::cuda
