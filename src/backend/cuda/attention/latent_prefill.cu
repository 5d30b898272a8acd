// Latent attention for many tokens a row. Latents are expanded to every head's keys and values, because a query then
// costs under a third of what it would against the latents. The workspace holds a bounded number of keys, so the rows
// go in passes: as many whole rows as fit, or a piece of a long row's earlier context.
#include <algorithm>

#include "backend/cuda/attention/latent.cuh"
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kGatherWarps = 8;
constexpr int kRotateThreads = 128;

struct Workspace {
  static constexpr int kFewestKeys = 1024;  // Keeps a pass worth its launches when steps are small.

  int keys;
  PerToken<bf16> latents;   // [keys][c | r]
  PerToken<bf16> expanded;  // [keys][heads][k | v]
  float4* carried;
  int* drawn_jobs;

  Workspace(Carver& carver, int heads, const StepLimits& limits)
      : keys(std::max(limits.tokens, kFewestKeys)),
        latents{carver.take<bf16>(int64_t{keys} * kCachedValues), kCachedValues},
        expanded{carver.take<bf16>(int64_t{keys} * heads * 2 * kHeadSize), heads * 2 * kHeadSize},
        carried(carver.take<float4>(carried_vectors<kHeadSize>(heads, limits.tokens))),
        drawn_jobs(carver.take<int>(1)) {}
};

// A block takes a token. A thread takes a piece of one head, and its partners.
__global__ void __launch_bounds__(kRotateThreads)
    rotate_queries_kernel(const LatentAttentionArgs args, const Batch batch) {
  constexpr int kLanes = kRotaryPairs / kPieceValues;
  __shared__ Rotation rotations[kRotaryPairs];
  let_next_kernel_start();
  const Place place = find_token(batch.rows, batch.span, static_cast<int>(blockIdx.x));
  if (place.row == batch.rows.count) return;
  const DeviceRow& row = batch.rows.rows[place.row];
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kRotaryPairs) rotations[thread] = Rotation::at(row.position + place.offset, args.frequencies[thread]);
  __syncthreads();
  const int pair = thread % kLanes * kPieceValues;
  bf16* first_head = args.queries[row.first_token + place.offset] + kHeadSize + pair;
  wait_for_earlier_kernels();

  for (int head = thread / kLanes; head < args.heads; head += kRotateThreads / kLanes) {
    bf16* at = first_head + head * kQuerySize;
    Floats pieces[] = {Floats::of(load_piece(at)), Floats::of(load_piece(at + kRotaryPairs))};
    rotate(pieces, rotations + pair);
    store_piece(at, pieces[0].rounded());
    store_piece(at + kRotaryPairs, pieces[1].rounded());
  }
}

// Packs the pass's latents, one for each warp. Those of new tokens are normalised, rotated and appended on the way.
__global__ void __launch_bounds__(kGatherWarps* kWarpSize)
    gather_kernel(const LatentAttentionArgs args, const Pass pass, const Workspace workspace) {
  let_next_kernel_start();
  const int index = static_cast<int>(blockIdx.x * kGatherWarps + threadIdx.x / kWarpSize);
  const Place place = locate(pass.rows.count, index, [&](int row) { return pass.keys_of(row); });
  if (place.row == pass.rows.count) return;
  const DeviceRow row = pass.rows.rows[place.row];
  const int key = pass.first_key_of(place.row) + place.offset;
  bf16* cached = cached_token(args.cache, pass.rows.pages + row.kv_pages, key, kCachedValues);
  const auto norm = Latent::normalizer(args.latent_norm);
  wait_for_earlier_kernels();

  const bool is_new = key >= row.position;
  Latent latent(is_new ? args.compressed[row.first_token + key - row.position] : cached);
  if (is_new) {
    latent.normalize(norm);
    if (args.frequencies != nullptr) latent.rotate(args.frequencies, key);
    latent.store(cached);
  }
  latent.store(workspace.latents[index]);
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.drawn_jobs = 0;
}

template <bool kGates>
struct ExpandedLatents {
  static constexpr int kKeySize = kQuerySize;
  static constexpr int kValueSize = kHeadSize;
  static constexpr int kKeys = 128;
  static constexpr int kStages = 2;
  static constexpr bool kMayGate = kGates;
  static constexpr bool kPacked = true;

  TileMap<kKeys, kHeadSize> expanded;
  TileMap<kKeys, kSharedKeySize> latents;

  __device__ void load_keys(Tile<kKeys, kKeySize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    expanded.load(&tile, barrier, {run.first, run.count, 2 * run.head * kHeadSize});
    latents.load(tile.panels[kHeadSize / kPanelColumns], barrier, {run.first, run.count, kLatentSize});
  }

  __device__ void load_values(Tile<kKeys, kValueSize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    expanded.load(&tile, barrier, {run.first, run.count, (2 * run.head + 1) * kHeadSize});
  }
};

template <bool kGates>
void attend(const LatentAttentionArgs& args, const Workspace& workspace, const Pass& pass, int keys,
            cudaStream_t stream) {
  const ExpandedLatents<kGates> source{{workspace.expanded, keys, args.heads * 2 * kHeadSize},
                                       {workspace.latents, keys, kCachedValues}};
  launch_prefill(source, args.queries,
                 {pass, args.heads, args.scale, args.gates, args.out, workspace.drawn_jobs, workspace.carried}, stream);
}

void run_pass(const LatentAttentionArgs& args, const Workspace& workspace, const Pass& pass, int keys,
              cudaStream_t stream) {
  launch(gather_kernel, {ceil_div(keys, kGatherWarps), kGatherWarps * kWarpSize}, stream, args, pass, workspace);
  wide::multiply(args.expand, workspace.latents, workspace.expanded, {.tokens = {.padded = keys}, .stream = stream});
  (args.gates.data != nullptr ? attend<true> : attend<false>)(args, workspace, pass, keys, stream);
}

void attend_expanded(const LatentAttentionArgs& args, const Batch& batch, cudaStream_t stream) {
  const Rows& rows = batch.rows;
  if (args.frequencies != nullptr)
    launch(rotate_queries_kernel, {batch.span.count, kRotateThreads}, stream, args, batch);
  Carver carver(args.workspace);
  const Workspace workspace(carver, args.heads, args.limits);

  for (int first = 0, end = 0; first < rows.count; first = end) {
    const DeviceRow& row = rows.host_rows[first];
    int first_key = 0;
    while (key_count(row) - first_key > workspace.keys) {
      const int end_key = std::min(first_key + workspace.keys, row.position);
      run_pass(args, workspace, {some_of(rows, first, 1), first_key, end_key}, end_key - first_key, stream);
      first_key = end_key;
    }
    int keys = key_count(row) - first_key;
    for (end = first + 1; end < rows.count && keys + key_count(rows.host_rows[end]) <= workspace.keys; ++end) {
      keys += key_count(rows.host_rows[end]);
    }
    run_pass(args, workspace, {some_of(rows, first, end - first), first_key}, keys, stream);
  }
}

}  // namespace
}  // namespace attention

size_t latent_attention_workspace_bytes(int heads, const StepLimits& limits) {
  Carver carver;
  const attention::Workspace workspace(carver, heads, limits);
  return std::max(carver.bytes(), attention::absorbed_workspace_bytes(heads, limits));
}

void latent_attention_prefill(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  for (const PrefillRun& run : plan_prefill(rows, args.limits, Costs::of_latent(args.heads), multiprocessor_count())) {
    run.splits ? attend_absorbed(args, run.batch, {}, stream) : attend_expanded(args, run.batch, stream);
  }
}

}  // namespace headrace::cuda
