// Causal attention of packed rows, bound by the tensor cores. Persistent blocks draw jobs of 128 queries of one head,
// longest first. Two warpgroups take turns at the tensor cores, and each computes a tile's softmax while its product
// with the previous tile's values runs.
//
// `Source` describes where keys and values are:
//
//   kKeySize, kValueSize, kKeys (in a tile), kStages, kMayGate
//   kPacked                                whether it counts keys through the pass, and not from the row's start
//   load_keys(tile, barrier, run), load_values(tile, barrier, run)
#pragma once

#include <algorithm>
#include <climits>
#include <span>

#include "backend/cuda/attention/flash.cuh"

namespace headrace::cuda::attention {

inline constexpr int kPrefillQueries = 2 * kWarpgroupRows;  // In a job.
inline constexpr int kPrefillConsumers = 2 * kWarpgroupSize;

// The rows and keys of one launch. A long row may take several, and its softmax is carried from each to the next.
struct Pass {
  static constexpr int kAllKeys = INT_MAX;

  Rows rows;
  int first_key = 0;       // The first row resumes here, at or before its position.
  int end_key = kAllKeys;  // The only row is suspended here, at or before its position.
  bool chunked = false;

  HEADRACE_PORTABLE int first_key_of(int row) const { return row == 0 ? first_key : 0; }
  HEADRACE_PORTABLE bool suspends() const { return end_key != kAllKeys; }

  __device__ DeviceRow row_at(int row) const { return as_cached(rows.rows[row], chunked); }
  __device__ int keys_of(int row) const { return min(key_count(row_at(row)), end_key) - first_key_of(row); }
};

struct PrefillArgs {
  Pass pass;
  int heads = 0;
  float scale = 0;
  PerToken<const bf16> gates;  // If it has data, its sigmoid multiplies the results.
  PerToken<bf16> out;
  int* drawn_jobs = nullptr;  // Zeroed by an earlier kernel.
  float4* carried = nullptr;  // Needed only by passes that suspend or resume.
};

template <int kValueSize>
int64_t carried_vectors(int heads, int tokens) {
  return int64_t{ceil_div(tokens, kPrefillQueries)} * heads * kPrefillConsumers * Flash<16, kValueSize>::kSavedVectors;
}

template <typename Source>
struct Prefill {
  using Attention = Flash<Source::kKeys, Source::kValueSize>;

  static constexpr int kKeys = Source::kKeys;
  static constexpr int kHeadsAtOnce = 8;  // Whose keys and values then stay in the L2 cache.
  static constexpr int kFirstTurnBarrier = 1;

  // Its tiles of keys go from the last to the first, so that those that need a mask come first.
  struct Job {
    int tiles;
    int head;
    int blank_queries;
    int first_token;  // Of the tile's row 0, even if that is blank.
    int position;     // Likewise, counted from the job's first key.
    int keys;
    int carry;  // Where the softmax is between passes.
    bool resumes;
  };

  struct Shared {
    JobQueue<Job, kPrefillQueries, Source::kKeySize> jobs;
    Ring<Tile<kKeys, Source::kKeySize>, Source::kStages> keys;
    Ring<Tile<kKeys, Source::kValueSize>, Source::kStages> values;
  };

  Source source;
  TileMap<kPrefillQueries, Source::kKeySize> queries;
  PrefillArgs args;
  int query_tiles;  // Of all rows.

  HEADRACE_PORTABLE static int query_tiles_of(const DeviceRow& row) {
    return ceil_div(row.token_count, kPrefillQueries);
  }

  __device__ Job describe(const Place& place, int head) const {
    const Pass& pass = args.pass;
    const DeviceRow row = pass.row_at(place.row);
    const int tile = query_tiles_of(row) - 1 - place.offset;
    const int end = min((tile + 1) * kPrefillQueries, row.token_count);
    const int first_key = pass.first_key_of(place.row);
    const int keys = min(row.position + end, pass.end_key) - first_key;
    return {.tiles = ceil_div(keys, kKeys),
            .head = head,
            .blank_queries = (tile + 1) * kPrefillQueries - end,
            .first_token = row.first_token + end - kPrefillQueries,
            .position = row.position + end - kPrefillQueries - first_key,
            .keys = keys,
            .carry = tile * args.heads + head,
            .resumes = first_key > 0};
  }

  // Loads job number `n`, whose keys the source counts from `first_key`. One thread calls it.
  __device__ void load_job(Shared& shared, unsigned n, unsigned loaded, const Job& job, const Page* pages,
                           int first_key) const {
    const auto run = [&](int step) {
      const int first = (job.tiles - 1 - step) * kKeys;
      return KeyRun{pages, job.head, first_key + first, min(job.keys - first, kKeys)};
    };
    const auto load_keys = [&](int step) {
      shared.keys.fill(loaded + step, [&](auto& to, Mbarrier& barrier) { source.load_keys(to, barrier, run(step)); });
    };
    const TilePlace place{job.first_token + job.blank_queries, kPrefillQueries - job.blank_queries,
                          job.head * Source::kKeySize};
    if (n > 0) queries.prefetch(place);  // Their tile is still in use.
    load_keys(0);
    shared.jobs.post(n, job, queries, place);
#pragma unroll 1
    for (int step = 0; step < job.tiles; ++step) {
      if (step + 1 < job.tiles) load_keys(step + 1);
      shared.values.fill(loaded + step,
                         [&](auto& to, Mbarrier& barrier) { source.load_values(to, barrier, run(step)); });
    }
  }

  __device__ void load(Shared& shared) const {
    const Rows& rows = args.pass.rows;
    unsigned n = 0;
    unsigned loaded = 0;
    for (int drawn = static_cast<int>(blockIdx.x); drawn < query_tiles * args.heads; ++n) {
      const int first_head = drawn / (query_tiles * kHeadsAtOnce) * kHeadsAtOnce;
      const int heads = min(args.heads - first_head, kHeadsAtOnce);
      const int index = drawn - first_head * query_tiles;
      const Place place = locate(rows.count, index / heads, [&](int row) { return query_tiles_of(rows.rows[row]); });
      const int first_key =
          Source::kPacked ? sum_over_rows(place.row, [&](int row) { return args.pass.keys_of(row); }) : 0;
      const Job job = describe(place, first_head + index % heads);
      if (elect_one()) load_job(shared, n, loaded, job, rows.pages + args.pass.row_at(place.row).kv_pages, first_key);
      __syncwarp();
      loaded += job.tiles;
      if (lane_index() == 0) drawn = static_cast<int>(gridDim.x) + atomicAdd(args.drawn_jobs, 1);
      drawn = __shfl_sync(kAllLanes, drawn, 0);
    }
    if (lane_index() == 0) shared.jobs.close(n);
  }

  __device__ void weigh(Attention& flash, const Job& job, int first_query, int tile) const {
    const int blank = max((tile + 1) * kKeys - job.keys, 0);
    const int visible = job.position + first_query - tile * kKeys + 1;  // To the warpgroup's first query.
    if (blank > 0 || visible < kKeys) flash.mask([&](int query) { return KeyRange{blank, visible + query}; });
    flash.exponentiate(args.scale);
  }

  __device__ void attend(Attention& flash, Shared& shared, unsigned n, unsigned& consumed, const Job& job,
                         int warpgroup) const {
    const int first_query = warpgroup * kWarpgroupRows;
    flash.start_scores(shared.jobs[n], first_query, shared.keys.wait(consumed));
    flash.finish_scores();
    shared.keys.release(consumed);
    if (job.tiles == 1) shared.jobs.release(n);
    weigh(flash, job, first_query, job.tiles - 1);
    flash.round_weights();
    flash.decay_values();

    for (int tile = job.tiles - 2; tile >= 0; --tile, ++consumed) {
      const auto& keys = shared.keys.wait(consumed + 1);
      named_barrier_sync(kFirstTurnBarrier + warpgroup, kPrefillConsumers);
      flash.start_scores(shared.jobs[n], first_query, keys);
      flash.start_values(shared.values.wait(consumed));
      named_barrier_arrive(kFirstTurnBarrier + 1 - warpgroup, kPrefillConsumers);
      flash.template finish_scores<1>();
      shared.keys.release(consumed + 1);
      if (tile == 0) shared.jobs.release(n);
      weigh(flash, job, first_query, tile);
      shared.values.wait(consumed);  // Passes at once, but its branch keeps ptxas from moving the softmax further down.
      flash.finish_values();
      shared.values.release(consumed);
      flash.round_weights();
      flash.decay_values();
    }

    flash.start_values(shared.values.wait(consumed));
    flash.finish_values();
    shared.values.release(consumed++);
  }

  __device__ float4* carried(const Job& job) const {
    return args.carried + int64_t{job.carry} * Attention::kSavedVectors * kPrefillConsumers + threadIdx.x;
  }

  __device__ void store(const Attention& flash, const Job& job, int warpgroup, int half) const {
    const int query = warpgroup * kWarpgroupRows + flash.query(half);
    const int token = job.first_token + query;
    const int first_column = job.head * Source::kValueSize;
    const bool exists = query >= job.blank_queries;
    const bool has_gate = Source::kMayGate && args.gates.data != nullptr;
    uint4 gates[Attention::kPieces];
#pragma unroll
    for (int n = 0; n < Attention::kPieces; ++n) {
      gates[n] = has_gate && exists ? load_piece(args.gates[token] + first_column + flash.column(n)) : uint4{};
    }
    const float factor = __fdividef(1, flash.sum(half));
#pragma unroll
    for (int n = 0; n < Attention::kPieces; ++n) {
      uint4 piece = transpose_in_quad(flash.piece(half, n, factor));
      if (has_gate) piece = gated(piece, gates[n]);
      if (exists) store_piece(args.out[token] + first_column + flash.column(n), piece);
    }
  }

  __device__ void consume(Shared& shared, int warpgroup) const {
    if (warpgroup == 1) named_barrier_arrive(kFirstTurnBarrier, kPrefillConsumers);
    unsigned consumed = 0;
    for (unsigned n = 0;; ++n) {
      const Job job = shared.jobs.take(n);
      if (job.tiles == 0) break;

      Attention flash;
      if (job.resumes) flash.resume(carried(job), kPrefillConsumers);
      attend(flash, shared, n, consumed, job, warpgroup);
      if (args.pass.suspends()) {
        flash.suspend(carried(job), kPrefillConsumers);
      } else {
        store(flash, job, warpgroup, 0);
        store(flash, job, warpgroup, 1);
      }
    }
    if (warpgroup == 0) named_barrier_sync(kFirstTurnBarrier, kPrefillConsumers);  // The last turn that was offered.
  }
};

template <typename Source>
__global__ void __launch_bounds__(kPrefillConsumers + kWarpgroupSize, 1)
    prefill_kernel(const __grid_constant__ Prefill<Source> prefill) {
  constexpr int kConsumerWarps = kPrefillConsumers / kWarpSize;
  auto& shared = shared_memory<typename Prefill<Source>::Shared>();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    shared.jobs.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    Mbarrier::publish();
  }
  __syncthreads();
  wait_for_earlier_kernels();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers<kConsumerRegisters>();
    prefill.consume(shared, warp / kWarpgroupWarps);
  } else {
    shrink_registers<kLoaderRegisters>();
    if (warp == kConsumerWarps) prefill.load(shared);
  }
}

// `queries` has [heads][kKeySize] for each token, and the scale in `args` is the softmax's.
template <typename Source>
void launch_prefill(const Source& source, PerToken<const bf16> queries, PrefillArgs args, cudaStream_t stream) {
  using Kernel = Prefill<Source>;
  int query_tiles = 0;
  int end_token = 0;
  for (const DeviceRow& row : std::span(args.pass.rows.host_rows, args.pass.rows.count)) {
    query_tiles += Kernel::query_tiles_of(row);
    end_token = std::max(end_token, row.first_token + row.token_count);
  }
  args.scale = scale_in_base_two(args.scale);
  const Kernel prefill{source, {queries, end_token, args.heads * Source::kKeySize}, args, query_tiles};
  const int blocks = std::min(query_tiles * args.heads, multiprocessor_count());
  launch(prefill_kernel<Source>, {blocks, kPrefillConsumers + kWarpgroupSize, sizeof(typename Kernel::Shared)}, stream,
         prefill);
}

}  // namespace headrace::cuda::attention
