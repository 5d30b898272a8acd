// The Hopper instructions that only the delta rule's kernels use.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/hopper.cuh"
#include "backend/cuda/runtime/launch.cuh"

namespace headrace::cuda::delta_rule {

// The shuffle shows the compiler that the whole warp branches alike on it.
__device__ inline int uniform_warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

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

// A barrier in shared memory. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  // The block, or the cluster, must synchronise between this and any use.
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Until the latest phase of this parity has ended. A new barrier counts as having ended one of parity 1.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// From global to shared memory, in the background. The addresses and the size are multiples of 16.
__device__ inline void bulk_copy(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// The same for what is read only once, and so should be the first to leave the L2 cache.
__device__ inline void bulk_stream(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; "
      "}" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

template <typename T>
__device__ inline void bulk_copy(T& to, const T& from, Barrier& barrier) {
  bulk_copy(&to, &from, sizeof(T), barrier);
}

// The two halves of a barrier over the cluster, which publishes new Barriers but no other writes.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores into the `to` of the cluster's block `rank`, and counts the bytes on that block's `barrier`.
__device__ inline void send(int rank, float& to, float value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [barrier]; }" ::"r"(
          shared_address(&to)),
      "r"(shared_address(&barrier)), "r"(rank), "f"(value)
      : "memory");
}

// The unit of a warpgroup product's B operand: 8 rows of 32 BF16 values, in the 64-byte swizzle. In shared memory it
// must start at a multiple of its size.
class OperandBlock {
 public:
  __device__ uint4& at(int row, int piece) { return pieces_[row][piece ^ (row / 2)]; }

  // For the operand that starts here. The next block has its next 8 rows, which go on `stride` bytes later.
  __device__ uint64_t describe(uint32_t stride) const {
    constexpr uint64_t kSwizzle64 = uint64_t{2} << 62;
    return (shared_address(this) & 0x3FFFF) >> 4 | stride >> 4 << 16 | sizeof(OperandBlock) >> 4 << 32 | kSwizzle64;
  }

 private:
  uint4 pieces_[8][4];
};

// Keeps the compiler from moving work on these registers across the warpgroup instructions on either side.
template <int kTiles>
__device__ inline void pin(float (&tiles)[kTiles][4]) {
#pragma unroll
  for (auto& tile : tiles) asm volatile("" : "+f"(tile[0]), "+f"(tile[1]), "+f"(tile[2]), "+f"(tile[3])::"memory");
}

__device__ inline void pin(uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

__device__ inline void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void warpgroup_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#define HEADRACE_TILE(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define HEADRACE_FOUR_TILES(i) HEADRACE_TILE(i), HEADRACE_TILE((i) + 1), HEADRACE_TILE((i) + 2), HEADRACE_TILE((i) + 3)

// d[64 x 32] += a[64 x 16] b[16 x 32], where the rows of b's blocks run along K.
__device__ inline void warpgroup_mma(float (&d)[4][4], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
      : HEADRACE_FOUR_TILES(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The same for d[64 x 16].
__device__ inline void warpgroup_mma(float (&d)[2][4], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
      "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
      : HEADRACE_TILE(0), HEADRACE_TILE(1)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// d[64 x 128] += a[64 x 16] b[16 x 128], where the rows of b's blocks run along N.
__device__ inline void warpgroup_mma_transposed(float (&d)[16][4], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
      : HEADRACE_FOUR_TILES(0), HEADRACE_FOUR_TILES(4), HEADRACE_FOUR_TILES(8), HEADRACE_FOUR_TILES(12)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef HEADRACE_FOUR_TILES
#undef HEADRACE_TILE

}  // namespace headrace::cuda::delta_rule
