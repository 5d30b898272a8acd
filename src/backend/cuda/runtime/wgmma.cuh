// Warpgroup matrix products: d[64 x N] (+)= a[64 x K] b[N x K]^T, where K is 32 bytes.
//
// A thread holds N / 2 accumulators: d[4 j + 2 h + e] is row 16 warp + lane / 4 + 8 h, column 8 j + 2 (lane % 4) + e.
// Issue wgmma_begin(), the products and wgmma_commit(); then wgmma_wait() and pin() before reading d.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/hopper.cuh"

namespace headrace::cuda {

// An operand in shared memory, in tiles of Swizzle::k128Bytes whose groups of 8 rows are 1024 bytes apart.
//
// Usually the tile's rows run along M or N, and 32 * i bytes into the tile is the i-th step along K. For a transposed
// `b` the rows run along K, a step is 2048 bytes, and `tile_stride` bytes lead to the tile with the next 64 of N.
struct SharedOperand {
  uint64_t bits;

  __device__ static SharedOperand at(const void* tile, uint32_t tile_stride = 16) {
    constexpr uint64_t kSwizzleAndGroupStride = 1ULL << 62 | uint64_t{1024 / 16} << 32;
    return {kSwizzleAndGroupStride | (tile_stride / 16 << 16) | (shared_address(tile) % (1U << 18) / 16)};
  }

  __device__ SharedOperand operator+(uint32_t bytes) const {
    return {(bits & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(bits) + bytes / 16)};
  }
};

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most kPending of the latest committed groups still run.
template <int kPending = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across this point.
template <int kCount>
__device__ inline void pin(float (&d)[kCount]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// Inline PTX cannot take an array, so the operand lists are spelled out for each N. For each of them there are:
//
//   wgmma_e4m3(d, a, b, accumulate)                both operands in shared memory
//   wgmma_bf16<kTransposeB>(d, a, b, accumulate)   `a` in shared memory, or uint32_t[4] laid out as for mma.m16n8k16
// clang-format off
#define HEADRACE_D8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                       "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define HEADRACE_D16(i) HEADRACE_D8(i), HEADRACE_D8((i) + 8)
#define HEADRACE_D24(i) HEADRACE_D16(i), HEADRACE_D8((i) + 16)
#define HEADRACE_D32(i) HEADRACE_D16(i), HEADRACE_D16((i) + 16)
#define HEADRACE_D40(i) HEADRACE_D32(i), HEADRACE_D8((i) + 32)
#define HEADRACE_D48(i) HEADRACE_D32(i), HEADRACE_D16((i) + 32)
#define HEADRACE_D56(i) HEADRACE_D48(i), HEADRACE_D8((i) + 48)
#define HEADRACE_D64(i) HEADRACE_D32(i), HEADRACE_D32((i) + 32)
#define HEADRACE_D96(i) HEADRACE_D64(i), HEADRACE_D32((i) + 64)
#define HEADRACE_D128(i) HEADRACE_D64(i), HEADRACE_D64((i) + 64)
#define HEADRACE_R8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define HEADRACE_R16 HEADRACE_R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define HEADRACE_R24 HEADRACE_R16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define HEADRACE_R32 HEADRACE_R24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define HEADRACE_R40 HEADRACE_R32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HEADRACE_R48 HEADRACE_R40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define HEADRACE_R56 HEADRACE_R48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define HEADRACE_R64 HEADRACE_R56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define HEADRACE_R96 HEADRACE_R64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define HEADRACE_R128 HEADRACE_R96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define HEADRACE_WGMMA(N, COUNT, I0, I1, I2, I3, I4, I5, I6) \
  __device__ inline void wgmma_e4m3(float (&d)[COUNT], SharedOperand a, SharedOperand b, bool accumulate) { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #I2 ", 0;\n" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" HEADRACE_R##COUNT "}, " \
                 "%" #I0 ", %" #I1 ", p, 1, 1;}" \
                 : HEADRACE_D##COUNT(0) : "l"(a.bits), "l"(b.bits), "r"(int{accumulate})); \
  } \
  template <bool kTransposeB = false> \
  __device__ inline void wgmma_bf16(float (&d)[COUNT], SharedOperand a, SharedOperand b, bool accumulate) { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #I2 ", 0;\n" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" HEADRACE_R##COUNT "}, " \
                 "%" #I0 ", %" #I1 ", p, 1, 1, 0, %" #I3 ";}" \
                 : HEADRACE_D##COUNT(0) : "l"(a.bits), "l"(b.bits), "r"(int{accumulate}), "n"(int{kTransposeB})); \
  } \
  template <bool kTransposeB = false> \
  __device__ inline void wgmma_bf16(float (&d)[COUNT], const uint32_t (&a)[4], SharedOperand b, bool accumulate) { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #I5 ", 0;\n" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" HEADRACE_R##COUNT "}, " \
                 "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, %" #I6 ";}" \
                 : HEADRACE_D##COUNT(0) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(int{accumulate}), \
                   "n"(int{kTransposeB})); \
  }

HEADRACE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
HEADRACE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
HEADRACE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
HEADRACE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
HEADRACE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
HEADRACE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
HEADRACE_WGMMA(112, 56, 56, 57, 58, 59, 60, 61, 62)
HEADRACE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
HEADRACE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
HEADRACE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace headrace::cuda
