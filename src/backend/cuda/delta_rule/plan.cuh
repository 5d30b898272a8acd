// Prefill's first kernel cuts the rows into chunks. It runs on the device, where alone a batch's lengths are known.
#pragma once

#include <algorithm>

#include "backend/cuda/delta_rule/chunk.cuh"
#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda::delta_rule {

struct RowPlan {
  Row row;
  int pending;  // Records, which is the same for every head.
  int first_chunk, chunks;
  int first_snapshot;
};

// The state before token `end` goes to the slot, if there is one.
struct PlannedSnapshot {
  int end;
  Slot slot;
};

struct alignas(16) Chunk {
  int row;
  int first;  // Token.
  int count;  // 0 if there is no such chunk.

  // The last token stands in for those past the end, so that no other row's is ever read.
  __device__ int token(int index) const { return first + min(index, count - 1); }
};

// How far `recur` has got with one head of a lone row: each half has stored the outputs of the chunks before this one.
struct alignas(128) Progress {
  int chunk[2];

  // The caller has synchronised with the threads that stored them.
  __device__ void publish(int half, int end) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(chunk + half), "r"(end) : "memory");
  }

  // By a warp.
  __device__ void wait_for(int index) const {
    for (;; __nanosleep(500)) {
      int end = 0;
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(end) : "l"(chunk + threadIdx.x % 2) : "memory");
      if (__all_sync(kAllLanes, end > index)) return;
    }
  }
};

// The workspace. Chunks are numbered without a scan: one spare number for each row and each snapshot makes room for the
// ragged chunk that it ends with.
struct Plan {
  int heads, row_count, snapshot_count, chunk_count;
  RowPlan* rows;
  PlannedSnapshot* snapshots;  // Ascending.
  Chunk* chunks;
  ChunkRecord* records;
  Progress* progress;  // [heads], where `finish` follows `recur` on the multiprocessors that it leaves idle, or null.

  HEADRACE_PORTABLE static int chunks_before(int tokens, int rows, int snapshots) {
    return tokens / kChunkTokens + rows + snapshots;
  }

  static Plan carve(Carver& carver, int heads, int rows, int tokens, int snapshots) {
    const int chunks = chunks_before(tokens, rows, snapshots);
    Progress* progress = carver.take<Progress>(heads);
    const bool follows = !carver.measuring() && rows == 1 && 4 * heads <= multiprocessor_count();
    return {heads,
            rows,
            snapshots,
            chunks,
            carver.take<RowPlan>(rows),
            carver.take<PlannedSnapshot>(snapshots),
            carver.take<Chunk>(chunks),
            carver.take<ChunkRecord>(int64_t{chunks} * heads),
            follows ? progress : nullptr};
  }

  __device__ ChunkRecord& record(int chunk, int head) const { return records[int64_t{chunk} * heads + head]; }

  // A grid of (heads, shares) blocks that is resident all at once. Its warps take a head's chunks in turn.
  dim3 grid(int warps, int blocks_per_multiprocessor, int busy_multiprocessors = 0) const {
    const int resident =
        std::max(1, (multiprocessor_count() - busy_multiprocessors) * blocks_per_multiprocessor / heads);
    return dim3(heads, std::min(resident, ceil_div(chunk_count, warps)));
  }

  dim3 finish_grid(int warps, int blocks_per_multiprocessor) const {
    return grid(warps, blocks_per_multiprocessor, progress != nullptr ? 2 * heads : 0);
  }

  // For such a grid: calls visit(chunk, its record) for the warp's chunks as `recur` finishes them, and waits for it.
  template <typename Visit>
  __device__ __forceinline__ void for_each_finished_chunk(const Visit& visit) const {
    if (progress == nullptr) wait_for_earlier_kernels();
    const int warps = blockDim.x / kWarpSize;
    for (int index = blockIdx.y * warps + uniform_warp_index(); index < chunk_count; index += gridDim.y * warps) {
      const Chunk chunk = chunks[index];
      if (chunk.count > 0) {
        if (progress != nullptr) progress[blockIdx.x].wait_for(index);
        visit(chunk, record(index, blockIdx.x));
      }
      __syncwarp();
    }
    wait_for_earlier_kernels();
  }

  // A snapshot ends a chunk. Calls visit(first token, end token, the slot for the state there) for each run of the
  // row's tokens that ends in one, and then for the rest.
  template <typename Visit>
  __device__ __forceinline__ void for_each_segment(const RowPlan& plan, const Visit& visit) const {
    const int row_end = plan.row.first_token + plan.row.token_count;
    for (int first = plan.row.first_token, index = plan.first_snapshot;; ++index) {
      const bool is_snapshot = plan.row.live && index < snapshot_count && snapshots[index].end <= row_end;
      const int end = is_snapshot ? max(snapshots[index].end, first) : row_end;
      visit(first, end, is_snapshot ? snapshots[index].slot : plan.row.to);
      if (!is_snapshot) return;
      first = end;
    }
  }

  __device__ RowPlan plan_row(const Row& row, int index) const {
    int snapshot = 0;
    for (int end = snapshot_count; snapshot < end;) {
      const int middle = (snapshot + end) / 2;
      if (snapshots[middle].end <= row.first_token) {
        snapshot = middle + 1;
      } else {
        end = middle;
      }
    }
    RowPlan plan{row, row.pending(0), chunks_before(row.first_token, index, snapshot), 0, snapshot};
    for_each_segment(plan,
                     [&](int first, int end, const Slot&) { plan.chunks += ceil_div(end - first, int{kChunkTokens}); });
    return plan;
  }
};

inline constexpr int kPlanThreads = 1024;

// One block. The source has row(index), and list_snapshots(plan), which the whole block calls.
template <typename Source>
__global__ void __launch_bounds__(kPlanThreads) plan_chunks(const __grid_constant__ Source source, Plan plan) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  for (int chunk = threadIdx.x; chunk < plan.chunk_count; chunk += kPlanThreads) plan.chunks[chunk] = {};
  if (plan.progress != nullptr && threadIdx.x < plan.heads) plan.progress[threadIdx.x] = {};
  source.list_snapshots(plan);
  __syncthreads();
  for (int row = threadIdx.x; row < plan.row_count; row += kPlanThreads) {
    plan.rows[row] = plan.plan_row(source.row(row), row);
  }
  __syncthreads();
  for (int row = threadIdx.x / kWarpSize; row < plan.row_count; row += kPlanThreads / kWarpSize) {
    const RowPlan row_plan = plan.rows[row];
    Chunk* chunks = plan.chunks + row_plan.first_chunk;
    plan.for_each_segment(row_plan, [&](int first, int end, const Slot&) {
      const int count = ceil_div(end - first, int{kChunkTokens});
      for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) {
        const int token = first + i * kChunkTokens;
        // One store, which stays whole even if bad lengths give two rows the same chunk.
        *reinterpret_cast<int4*>(chunks + i) = {row, token, min(end - token, kChunkTokens), 0};
      }
      chunks += count;
    });
  }
}

// Takes each row's state through its chunks' records, and writes it and the snapshots.
void recur_over_chunks(const Plan& plan, StateLayout layout, cudaStream_t stream);

}  // namespace headrace::cuda::delta_rule
