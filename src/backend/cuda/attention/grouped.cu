// Grouped-query attention. One kernel normalises, rotates and appends; then decoding and prefill both read the pages.
#include <algorithm>
#include <type_traits>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/attention/rotation.cuh"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kMostThreads = 512;

struct Workspace {
  PerToken<bf16> queries;  // [tokens][heads][head_size], rotated
  int* drawn_jobs;
  Split split;

  Workspace(Carver& carver, const GroupedAttentionShape& shape, const StepLimits& limits)
      : queries{carver.take<bf16>(int64_t{std::max(limits.tokens, limits.rows)} * shape.heads * shape.head_size),
                shape.heads * shape.head_size},
        drawn_jobs(carver.take<int>(1)),
        split(Split::carve(carver, shape.heads, shape.kv_heads, shape.head_size, limits.rows, multiprocessor_count())) {
  }
};

__device__ float temperature(const GroupedAttentionArgs& args, int position) {
  if (args.temperature_interval == 0) return 1;
  const int intervals = (position + 1) / args.temperature_interval;
  return 1 + args.temperature_gain * __logf(static_cast<float>(1 + intervals));
}

// One of a token's heads: the queries come first, then the keys and the values.
struct Head {
  const bf16* from = nullptr;  // None past the last head.
  bf16* to = nullptr;
  Norm norm;
  bool rotates = false;
  float factor = 1;
};

__device__ Head find_head(const GroupedAttentionArgs& args, int index, int token, int position, bf16* queries,
                          bf16* cached) {
  const auto [heads, kv_heads, size] = args.shape;
  const int key = index - heads;
  const int value = key - kv_heads;
  if (key < 0) {
    return {args.queries[token] + index * size, queries + index * size, args.query_norm, true,
            temperature(args, position)};
  }
  if (value < 0) return {args.keys[token] + key * size, cached + key * size, args.key_norm, true};
  if (value < kv_heads) return {args.values[token] + value * size, cached + key * size};
  return {};
}

// The grid runs over the live tokens and their heads. A thread takes two pieces of a head: either a piece that turns
// and its partners, or two that stay.
template <int kSize>
__global__ void __launch_bounds__(kMostThreads)
    rotate_and_append_kernel(const GroupedAttentionArgs args, const Rows rows, const Workspace workspace) {
  constexpr int kLanes = kSize / (2 * kPieceValues);
  __shared__ Rotation rotations[kSize / 2];
  let_next_kernel_start();
  const Place place = locate(rows.count, blockIdx.x, [&](int row) { return rows.rows[row].token_count; });
  if (place.row == rows.count) return wait_for_earlier_kernels();
  const DeviceRow row = as_cached(rows.rows[place.row], args.cache.chunked);
  const int token = row.first_token + place.offset;
  const int position = rows.rows[place.row].position + place.offset;
  bf16* cached =
      cached_token(args.cache, rows.pages + row.kv_pages, row.position + place.offset, 2 * args.shape.kv_heads * kSize);
  const Head head = find_head(args, (blockIdx.y * blockDim.x + threadIdx.x) / kLanes, token, position,
                              workspace.queries[token], cached);

  const int pairs = args.rotary_pairs;
  const int pair = lane_index() % kLanes * kPieceValues;
  const int columns[] = {pair < pairs ? pair : pair + pairs, pair < pairs ? pair + pairs : pair + kSize / 2};
  const PieceNorm<kLanes> norm(head.norm, columns[0], columns[1]);
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) rotations[i] = Rotation::at(position, args.frequencies[i]);
  __syncthreads();
  wait_for_earlier_kernels();

  const auto load = [&](int column) {
    return Floats::of(head.from != nullptr ? load_piece(head.from + column) : uint4{});
  };
  Floats pieces[] = {load(columns[0]), load(columns[1])};
  norm.apply(pieces);
  if (head.rotates && pair < pairs) rotate(pieces, rotations + pair);
  pieces[0].scale(head.factor);
  pieces[1].scale(head.factor);
  if (head.from != nullptr) {
    store_piece(head.to + columns[0], pieces[0].rounded());
    store_piece(head.to + columns[1], pieces[1].rounded());
  }
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) *workspace.drawn_jobs = 0;
}

template <int kSize>
void rotate_and_append(const GroupedAttentionArgs& args, const Rows& rows, int tokens, const Workspace& workspace,
                       cudaStream_t stream) {
  const int threads = round_up((args.shape.heads + 2 * args.shape.kv_heads) * kSize / (2 * kPieceValues), kWarpSize);
  launch(rotate_and_append_kernel<kSize>,
         {dim3(tokens, ceil_div(threads, kMostThreads)), std::min(threads, kMostThreads)}, stream, args, rows,
         workspace);
}

// Serves as decoding's Cache and as prefill's Source.
template <int kSize>
struct CachedHeads {
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = kSize;
  static constexpr int kKeys = kDecodeKeys;
  static constexpr int kWarpgroups = 1;
  static constexpr int kStages = 512 / kSize;
  static constexpr bool kMayGate = true;
  static constexpr bool kPacked = false;

  struct Stage {
    Tile<kKeys, kSize> key_tile, value_tile;

    __device__ const auto& keys() const { return key_tile; }
    __device__ const auto& values() const { return value_tile; }
  };

  TileMap<kKeys, kSize> map;
  int page_tokens;
  int kv_heads;
  int group;
  CachePolicy policy;

  CachedHeads(const GroupedAttentionArgs& args, CachePolicy policy)
      : map(args.cache, 2 * args.shape.kv_heads * kSize),
        page_tokens(args.cache.arena.page_tokens),
        kv_heads(args.shape.kv_heads),
        group(args.shape.heads / kv_heads),
        policy(policy) {}

  __device__ void prefetch_map() const { map.prefetch_map(); }

  __device__ void load_keys(Tile<kKeys, kSize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&tile, barrier, run.in_page(page_tokens, run.head / group * kSize), policy);
  }

  __device__ void load_values(Tile<kKeys, kSize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&tile, barrier, run.in_page(page_tokens, (kv_heads + run.head / group) * kSize), policy);
  }

  __device__ void load(Stage& stage, Mbarrier& barrier, const KeyRun& run) const {
    load_keys(stage.key_tile, barrier, run);
    load_values(stage.value_tile, barrier, run);
  }
};

// Calls run(size, workspace) with the head size as a constant.
template <typename Run>
void dispatch(const GroupedAttentionArgs& args, const Run& run) {
  invariant(args.rotary_pairs % kPieceValues == 0 && 2 * args.rotary_pairs <= args.shape.head_size,
            "the rotated channels are whole pieces of a head");
  Carver carver(args.workspace);
  const Workspace workspace(carver, args.shape, args.limits);
  if (args.shape.head_size == 64) return run(std::integral_constant<int, 64>{}, workspace);
  if (args.shape.head_size == 128) return run(std::integral_constant<int, 128>{}, workspace);
  if (args.shape.head_size == 256) return run(std::integral_constant<int, 256>{}, workspace);
  broken_invariant("grouped attention has heads of 64, 128 or 256");
}

}  // namespace
}  // namespace attention

size_t grouped_attention_workspace_bytes(const GroupedAttentionShape& shape, const StepLimits& limits) {
  Carver carver;
  const attention::Workspace workspace(carver, shape, limits);
  return carver.bytes();
}

void grouped_attention_decode(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  if (rows.count == 0) return;
  invariant(rows.count <= args.limits.rows, "the decoding rows are within the step's limits");
  dispatch(args, [&]<int kSize>(std::integral_constant<int, kSize>, const Workspace& workspace) {
    rotate_and_append<kSize>(args, rows, rows.count, workspace, stream);
    launch_decode(CachedHeads<kSize>(args, CachePolicy::kEvictFirst), workspace.queries.data, rows, args.cache.chunked,
                  workspace.split, args.scale, stream);
    merge_parts(workspace.split, rows, args.gates, args.out, stream);
  });
}

void grouped_attention_prefill(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  if (rows.count == 0) return;
  dispatch(args, [&]<int kSize>(std::integral_constant<int, kSize>, const Workspace& workspace) {
    rotate_and_append<kSize>(args, rows, count_tokens(rows, args.limits), workspace, stream);
    launch_prefill(CachedHeads<kSize>(args, CachePolicy::kNormal), workspace.queries,
                   {{.rows = rows, .chunked = args.cache.chunked},
                    args.shape.heads,
                    args.scale,
                    args.gates,
                    args.out,
                    workspace.drawn_jobs},
                   stream);
  });
}

}  // namespace headrace::cuda
