// Attention of rows with few tokens over their pages, divided as split.h describes. It serves decoding, and the prefill
// rows that batch.h sends here. Bound by reading the pages once, until a row has some 128 queries that share keys.
//
// `Cache` describes the pages:
//
//   kKeySize, kValueSize
//   kWarpgroups, kStages                   one or two warpgroups divide the values' columns
//   Stage                                  a tile's keys() and values()
//   place_of(pages, kv_head, keys)         where the keys are
//   prefetch_map(), load(stage, barrier, place, policy)
#pragma once

#include "backend/cuda/attention/line.cuh"

namespace headrace::cuda::attention {

static_assert(Split::kTileQueries == kWarpgroupRows);

// Kernels that still run may have cached this many positions before a row's: a drafter's passes follow each other.
inline constexpr int kRecentKeys = 2 * (kMaxDrafts + 1);

template <typename Cache>
struct Decode {
  static constexpr int kConsumers = Cache::kWarpgroups * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpgroupSize;
  static constexpr int kValues = Cache::kValueSize / Cache::kWarpgroups;  // Of a warpgroup.
  static constexpr int kSoftmaxBarrier = 1;

  using Attention = Flash<kDecodeKeys, kValues>;

  // A Part, for the consumers. Its queries are the last rows of their tile.
  struct Job {
    int tiles;
    int first_tile;
    int position;  // The row's.
    int end_key;
    int blank_queries;
    int first_query;  // Among the row's that share keys.
    int first_result;
    Parts parts;
  };

  struct Shared {
    JobQueue<Job, kWarpgroupRows, Cache::kKeySize> jobs;
    Ring<typename Cache::Stage, Cache::kStages> stages;
    SharedSoftmax<kDecodeKeys> softmax;
  };

  Cache cache;
  TileMap<kWarpgroupRows, Cache::kKeySize> queries;  // Numbered as `split` does.
  Sight sight;
  Split split;
  float scale;

  // Loads job number `n`. One thread calls it.
  __device__ void load_job(Shared& shared, unsigned n, unsigned loaded, const Part& part, int first_token) const {
    const DeviceRow& row = part.row;
    const int first_query = part.query_tile * kWarpgroupRows;
    const TilePlace from{split.first_query(part.kv_head, row.first_token - first_token) + first_query,
                         min(row.token_count * split.group - first_query, kWarpgroupRows)};
    const Job job{.tiles = part.tiles,
                  .first_tile = part.first_tile,
                  .position = row.position,
                  .end_key = key_count(row),
                  .blank_queries = kWarpgroupRows - from.count,
                  .first_query = first_query,
                  .first_result = part.parts.count > 0 ? from.row : part.parts.origin,
                  .parts = part.parts};
    const CachePolicy policy = split.query_tiles(row.token_count) > 1 ? CachePolicy::kNormal : CachePolicy::kEvictFirst;
    const auto place_of = [&](int tile) {
      return cache.place_of(sight.batch.rows.pages + row.kv_pages, part.kv_head,
                            sight.in_tile(job.first_tile + tile, job.position, job.end_key));
    };

    // With what earlier steps cached, the ring can fill before the queries exist.
    const int settled = max((row.position - kRecentKeys) / kDecodeKeys - job.first_tile, 0);
    const int early = min(min(job.tiles, settled), n == 0 ? Cache::kStages : Cache::kStages - 1);
#pragma unroll 1
    for (int tile = 0; tile <= job.tiles; ++tile) {
      const TilePlace place = place_of(min(tile, job.tiles - 1));
      if (tile == early) {
        wait_for_earlier_kernels();
        shared.jobs.post(n, job, queries, from);
      }
      if (tile == job.tiles) break;
      shared.stages.fill(loaded + tile,
                         [&](auto& stage, Mbarrier& barrier) { cache.load(stage, barrier, place, policy); });
    }
  }

  __device__ void load(Shared& shared) const {
    unsigned n = 0;
    unsigned loaded = 0;
    const int first_token = span_of(sight.batch).first;
    Line(sight, split).for_each_part([&](const Part& part) {
      if (elect_one()) load_job(shared, n, loaded, part, first_token);
      __syncwarp();
      ++n;
      loaded += part.tiles;
    });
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

  __device__ void mask(Attention& flash, const Job& job, int tile) const {
    const int tile_start = tile * kDecodeKeys;
    if (tile_start >= job.end_key - sight.behind && tile_start + kDecodeKeys <= job.position + 1) return;
    const KeyRange keys = sight.in_tile(tile, job.position, job.end_key);
    const int end = keys.first + keys.count;
    flash.mask([&](int query) {
      const int position =
          job.position + SmallDivisor(split.group).quotient(job.first_query + query - job.blank_queries);
      const int first = max(sight.first_key(position), keys.first);
      return KeyRange{first - (end - kDecodeKeys), min(position + sight.ahead, end) - first};
    });
  }

  __device__ void store(const Attention& flash, const Job& job, int warpgroup) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = flash.query(half) - job.blank_queries;
      const float sum = flash.sum(half);
      if (query < 0) continue;
      const int64_t result = job.first_result + query;
      bf16* to = split.values + result * Cache::kValueSize + warpgroup * kValues;
      const float factor = sum > 0 ? __fdividef(1, sum) : 0;  // A query may see nothing of a part.
#pragma unroll
      for (int n = 0; n < Attention::kPieces; ++n) store_piece(to + flash.column(n), flash.piece(half, n, factor));
      if (warpgroup != 0 || lane_index() % 4 != 0) continue;
      split.log_sums[result] = flash.log_sum(half, sum);
      if (job.parts.count > 0) split.parts[result] = {job.parts.origin + query, job.parts.stride, job.parts.count};
    }
  }

  __device__ void consume(Shared& shared, int warpgroup) const {
    unsigned consumed = 0;
    for (unsigned n = 0;; ++n) {
      const Job job = shared.jobs.take(n);
      if (job.tiles == 0) return;

      Attention flash;
      for (int tile = 0; tile < job.tiles; ++tile, ++consumed) {
        const auto& stage = shared.stages.wait(consumed);
        if (warpgroup == 0) {
          flash.start_scores(shared.jobs[n], 0, stage.keys());
          flash.finish_scores();
        }
        if (tile == job.tiles - 1) shared.jobs.release(n);
        if (warpgroup == 0) {
          mask(flash, job, job.first_tile + tile);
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

// `queries` is [split.queries()][kKeySize]. The results are left in `split`, for merge_parts().
template <typename Cache>
void launch_decode(const Cache& cache, const bf16* queries, const Sight& sight, const Split& split, float scale,
                   cudaStream_t stream) {
  using Kernel = Decode<Cache>;
  const Kernel decode{
      cache, {{queries, Cache::kKeySize}, split.queries(), Cache::kKeySize}, sight, split, scale_in_base_two(scale)};
  launch(decode_kernel<Cache>, {split.blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, stream, decode);
}

}  // namespace headrace::cuda::attention
