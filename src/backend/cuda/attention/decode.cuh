// Attention of one token a row over its pages, divided as split.h describes. Bound by reading the pages once: the
// heads that share keys are the rows of one tile of queries.
//
// `Cache` describes the pages:
//
//   kKeySize, kValueSize
//   kWarpgroups, kStages                   one or two warpgroups divide the values' columns
//   Stage                                  a tile's keys() and values()
//   prefetch_map(), load(stage, barrier, run)
#pragma once

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/attention/split.h"

namespace headrace::cuda::attention {

inline constexpr int kDecodeKeys = 64;  // In a tile.
static_assert(Split::kStrandHeads == kWarpgroupRows);

template <typename Cache>
struct Decode {
  static constexpr int kConsumers = Cache::kWarpgroups * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpgroupSize;
  static constexpr int kValues = Cache::kValueSize / Cache::kWarpgroups;  // Of a warpgroup.
  static constexpr int kSoftmaxBarrier = 1;

  using Attention = Flash<kDecodeKeys, kValues>;

  // A block's part of one strand.
  struct Job {
    int tiles;
    int blank_keys;  // In its last tile.
    int heads;
    int slot;
  };

  struct Shared {
    JobQueue<Job, kWarpgroupRows, Cache::kKeySize> jobs;
    Ring<typename Cache::Stage, Cache::kStages> stages;
    SharedSoftmax<kDecodeKeys> softmax;
  };

  Cache cache;
  TileMap<kWarpgroupRows, Cache::kKeySize> queries;  // A row for each head of each row.
  Rows rows;
  Split split;
  float scale;

  __device__ int strand_tiles_of(int row) const { return ceil_div(key_count(rows.rows[row]), kDecodeKeys); }

  // Loads `tiles` tiles of one strand, from `place` on, as job number `n`. One thread calls it.
  __device__ void load_job(Shared& shared, unsigned n, unsigned loaded, const Place& place, int tiles,
                           int share) const {
    const DeviceRow row = rows.rows[place.row];
    const int strand_tiles = strand_tiles_of(place.row);
    const int strand_in_row = place.offset / strand_tiles;
    const int strand = place.row * split.row_strands() + strand_in_row;
    const int first_tile = place.offset % strand_tiles;
    const int head_in_group = strand_in_row % split.group_strands() * Split::kStrandHeads;
    const int head = strand_in_row / split.group_strands() * split.group + head_in_group;
    const Job job{.tiles = tiles,
                  .blank_keys = max((first_tile + tiles) * kDecodeKeys - key_count(row), 0),
                  .heads = min(split.group - head_in_group, Split::kStrandHeads),
                  .slot = strand + static_cast<int>(blockIdx.x)};

    // Earlier steps wrote all tiles but the strand's last, so the ring can fill before the queries exist.
    const int early = min(min(tiles, strand_tiles - 1 - first_tile), n == 0 ? Cache::kStages : Cache::kStages - 1);
#pragma unroll 1
    for (int tile = 0; tile <= tiles; ++tile) {
      if (tile == early) {
        wait_for_earlier_kernels();
        shared.jobs.post(n, job, queries, {.row = place.row * split.heads + head, .count = job.heads});
      }
      if (tile == tiles) break;
      const int first = (first_tile + tile) * kDecodeKeys;
      const KeyRun run{rows.pages + row.kv_pages, head, first, min(key_count(row) - first, kDecodeKeys)};
      shared.stages.fill(loaded + tile, [&](auto& stage, Mbarrier& barrier) { cache.load(stage, barrier, run); });
    }
    if (first_tile == 0) split.parts[strand] = {job.slot, 1 + ceil_div(strand_tiles - tiles, share)};
  }

  __device__ void load(Shared& shared) const {
    const int row_strands = split.row_strands();
    const auto row_tiles = [&](int row) { return row_strands * strand_tiles_of(row); };
    const int total = sum_over_rows(rows.count, row_tiles);
    const int share = ceil_div(total, split.blocks);
    const int first = static_cast<int>(blockIdx.x) * share;
    const int tiles = min(total - first, share);
    unsigned n = 0;
    for (int loaded = 0; loaded < tiles; ++n) {
      const Place place = locate(rows.count, first + loaded, row_tiles);
      const int strand_tiles = strand_tiles_of(place.row);
      const int job_tiles = min(strand_tiles - place.offset % strand_tiles, tiles - loaded);
      if (elect_one()) load_job(shared, n, loaded, place, job_tiles, share);
      __syncwarp();
      loaded += job_tiles;
    }
    if (lane_index() == 0) shared.jobs.close(n);
    // Other idle blocks leave at once, which makes room for the next kernel.
    if (blockIdx.x == 0) wait_for_earlier_kernels();
  }

  // The first warpgroup computes the weights for both.
  __device__ static void pass_weights(Attention& flash, Shared& shared, int warpgroup) {
    named_barrier_sync(kSoftmaxBarrier, kConsumers);
    if (warpgroup == 0) flash.share(shared.softmax);
    named_barrier_sync(kSoftmaxBarrier, kConsumers);
    if (warpgroup != 0) flash.adopt(shared.softmax);
  }

  __device__ void store(const Attention& flash, const Job& job, int warpgroup) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = flash.query(half) - (kWarpgroupRows - job.heads);
      const float sum = flash.sum(half);
      if (head < 0) continue;
      const int64_t result = int64_t{job.slot} * split.slot_heads() + head;
      bf16* to = split.values + result * Cache::kValueSize + warpgroup * kValues;
      flash.for_each_piece(half, sum, [&](int column, uint4 piece) { store_piece(to + column, piece); });
      if (warpgroup == 0 && lane_index() % 4 == 0) split.log_sums[result] = flash.log_sum(half, sum);
    }
  }

  __device__ void consume(Shared& shared, int warpgroup) const {
    unsigned consumed = 0;
    for (unsigned n = 0;; ++n) {
      const Job job = shared.jobs.take(n);
      if (job.tiles == 0) return;

      Attention flash;
      for (int tile = 0; tile < job.tiles; ++tile, ++consumed) {
        const bool is_last = tile == job.tiles - 1;
        const auto& stage = shared.stages.wait(consumed);
        if (warpgroup == 0) {
          flash.start_scores(shared.jobs[n], 0, stage.keys());
          flash.finish_scores();
        }
        if (is_last) shared.jobs.release(n);
        if (warpgroup == 0) {
          if (is_last && job.blank_keys > 0) flash.mask(job.blank_keys, [](int) { return kDecodeKeys; });
          flash.exponentiate(scale);
          flash.round_weights();
        }
        if constexpr (Cache::kWarpgroups > 1) pass_weights(flash, shared, warpgroup);
        if (tile > 0) flash.decay_values();
        flash.start_values(stage.values(), warpgroup * kValues);
        flash.finish_values();
        shared.stages.release(consumed);
      }
      store(flash, job, warpgroup);
    }
  }
};

template <typename Cache>
__global__ void __launch_bounds__(Decode<Cache>::kThreads, 1)
    decode_kernel(const __grid_constant__ Decode<Cache> decode) {
  constexpr int kConsumerWarps = Decode<Cache>::kConsumers / kWarpSize;
  auto& shared = shared_memory<typename Decode<Cache>::Shared>();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    decode.cache.prefetch_map();
    decode.queries.prefetch_map();
    shared.jobs.init(kConsumerWarps);
    shared.stages.init(kConsumerWarps);
    Mbarrier::publish();
  }
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    if constexpr (Cache::kWarpgroups > 1) grow_registers<kConsumerRegisters>();
    decode.consume(shared, Cache::kWarpgroups > 1 ? warp / kWarpgroupWarps : 0);
  } else {
    if constexpr (Cache::kWarpgroups > 1) shrink_registers<kLoaderRegisters>();
    if (warp == kConsumerWarps) decode.load(shared);
  }
}

// `queries` is [rows][heads][kKeySize]. The results are left in `split`, for merge_parts().
template <typename Cache>
void launch_decode(const Cache& cache, const bf16* queries, const Rows& rows, const Split& split, float scale,
                   cudaStream_t stream) {
  using Kernel = Decode<Cache>;
  const Kernel decode{cache,
                      {{queries, Cache::kKeySize}, rows.count * split.heads, Cache::kKeySize},
                      rows,
                      split,
                      scale_in_base_two(scale)};
  launch(decode_kernel<Cache>, {split.blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream, decode);
}

}  // namespace headrace::cuda::attention
