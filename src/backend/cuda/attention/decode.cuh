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
  bool chunked;
  Split split;
  float scale;

  __device__ DeviceRow row_at(int row) const { return as_cached(rows.rows[row], chunked); }
  __device__ int strand_tiles_of(int row) const { return ceil_div(key_count(row_at(row)), kDecodeKeys); }

  // Consecutive tiles of one strand.
  struct Part {
    int row;
    int strand_in_row;
    int first_tile;
    int tiles;
  };

  // Loads job number `n`. One thread calls it.
  __device__ void load_job(Shared& shared, unsigned n, unsigned loaded, const Part& part, int share) const {
    const auto [row_index, strand_in_row, first_tile, tiles] = part;
    const DeviceRow row = row_at(row_index);
    const int strand_tiles = strand_tiles_of(row_index);
    const int strand = row_index * split.row_strands() + strand_in_row;
    const StrandHeads heads = split.heads_of(strand_in_row);
    const Job job{.tiles = tiles,
                  .blank_keys = max((first_tile + tiles) * kDecodeKeys - key_count(row), 0),
                  .heads = heads.count,
                  .slot = strand + static_cast<int>(blockIdx.x)};

    // Earlier steps wrote all tiles but the strand's last, so the ring can fill before the queries exist.
    const int early = min(min(tiles, strand_tiles - 1 - first_tile), n == 0 ? Cache::kStages : Cache::kStages - 1);
#pragma unroll 1
    for (int tile = 0; tile <= tiles; ++tile) {
      if (tile == early) {
        wait_for_earlier_kernels();
        shared.jobs.post(n, job, queries, {.row = row_index * split.heads + heads.first, .count = heads.count});
      }
      if (tile == tiles) break;
      const int first = (first_tile + tile) * kDecodeKeys;
      const KeyRun run{rows.pages + row.kv_pages, heads.first, first, min(key_count(row) - first, kDecodeKeys)};
      shared.stages.fill(loaded + tile, [&](auto& stage, Mbarrier& barrier) { cache.load(stage, barrier, run); });
    }
    if (first_tile == 0) split.parts[strand] = {job.slot, 1 + ceil_div(strand_tiles - tiles, share)};
  }

  __device__ void load(Shared& shared) const {
    const int row_strands = split.row_strands();
    const int all_tiles = row_strands * sum_over_rows(rows.count, [&](int row) { return strand_tiles_of(row); });
    const int share = max(ceil_div(all_tiles, split.blocks), 1);
    const auto shares_of = [&](int row) { return ceil_div(strand_tiles_of(row), share); };
    const bool pads = share > 1 && row_strands * sum_over_rows(rows.count, shares_of) <= split.blocks;
    const auto length_of = [&](int row) { return pads ? shares_of(row) * share : strand_tiles_of(row); };

    unsigned n = 0;
    for (int loaded = 0; loaded < share; ++n) {
      const int next = static_cast<int>(blockIdx.x) * share + loaded;
      const Place place = locate(rows.count, next, [&](int row) { return row_strands * length_of(row); });
      if (place.row == rows.count) break;
      const int length = length_of(place.row);
      const int first_tile = place.offset % length;
      const int tiles = min(strand_tiles_of(place.row) - first_tile, share - loaded);
      if (elect_one()) load_job(shared, n, loaded, {place.row, place.offset / length, first_tile, tiles}, share);
      __syncwarp();
      loaded += pads ? share : tiles;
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
      const float factor = __fdividef(1, sum);
#pragma unroll
      for (int n = 0; n < Attention::kPieces; ++n) store_piece(to + flash.column(n), flash.piece(half, n, factor));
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
void launch_decode(const Cache& cache, const bf16* queries, const Rows& rows, bool chunked, const Split& split,
                   float scale, cudaStream_t stream) {
  using Kernel = Decode<Cache>;
  const Kernel decode{cache, {{queries, Cache::kKeySize}, rows.count * split.heads, Cache::kKeySize},
                      rows,  chunked,
                      split, scale_in_base_two(scale)};
  launch(decode_kernel<Cache>, {split.blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream, decode);
}

}  // namespace headrace::cuda::attention
