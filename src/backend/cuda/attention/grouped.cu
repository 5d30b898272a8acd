// Grouped-query attention. One kernel normalises, rotates and appends; then decoding and prefill both read the pages.
#include <algorithm>
#include <numbers>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/prefill.cuh"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kThreads = 256;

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

// The cosine and the sine. Whole turns are removed in double precision, as fp32 would lose the angle's last digits.
__device__ float2 rotation(int position, float frequency) {
  const double turns = position * static_cast<double>(frequency) * (std::numbers::inv_pi / 2);
  float2 result;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &result.y, &result.x);
  return result;
}

// Normalises and rotates `count` heads. A thread holds a piece of a head's first half and its partners in the second.
template <int kSize>
__device__ void rotate_heads(const bf16* from, bf16* to, int count, const Norm& norm, const float2* rotations) {
  constexpr int kHalf = kSize / 2;
  constexpr int kLanes = kHalf / kPieceValues;
  const int column = lane_index() % kLanes * kPieceValues;
  for (int first = 0; first < count; first += kThreads / kLanes) {
    const int head = first + static_cast<int>(threadIdx.x) / kLanes;
    const int at = min(head, count - 1) * kSize + column;  // Idle lanes take part in the norm's shuffles.
    Floats halves[] = {Floats::of(load_piece(from + at)), Floats::of(load_piece(from + at + kHalf))};
    if (norm.weight != nullptr) {
      normalize<kLanes>(halves, {Floats::load(norm.weight + column), Floats::load(norm.weight + column + kHalf)},
                        norm.epsilon);
    }
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      const float2 turn = rotations[column + i];
      const float x = halves[0].values[i];
      const float y = halves[1].values[i];
      halves[0].values[i] = x * turn.x - y * turn.y;
      halves[1].values[i] = y * turn.x + x * turn.y;
    }
    if (head < count) {
      store_piece(to + at, halves[0].rounded());
      store_piece(to + at + kHalf, halves[1].rounded());
    }
  }
}

// A block for each live token.
template <int kSize>
__global__ void __launch_bounds__(kThreads)
    rotate_and_append_kernel(const GroupedAttentionArgs args, const Rows rows, const Workspace workspace) {
  __shared__ float2 rotations[kSize / 2];
  let_next_kernel_start();
  const Place place = locate(rows.count, blockIdx.x, [&](int row) { return rows.rows[row].token_count; });
  if (place.row == rows.count) return wait_for_earlier_kernels();
  const DeviceRow& row = rows.rows[place.row];
  const int token = row.first_token + place.offset;
  const int position = row.position + place.offset;
  const int key_values = args.shape.kv_heads * kSize;
  bf16* cached = cached_token(args.cache, rows.pages + row.kv_pages, position, 2 * key_values);
  if (threadIdx.x < kSize / 2) rotations[threadIdx.x] = rotation(position, args.frequencies[threadIdx.x]);
  __syncthreads();
  wait_for_earlier_kernels();

  rotate_heads<kSize>(args.queries[token], workspace.queries[token], args.shape.heads, args.query_norm, rotations);
  rotate_heads<kSize>(args.keys[token], cached, args.shape.kv_heads, args.key_norm, rotations);
  for (int column = threadIdx.x * kPieceValues; column < key_values; column += kThreads * kPieceValues) {
    store_piece(cached + key_values + column, load_piece(args.values[token] + column));
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.drawn_jobs = 0;
}

// Serves as decoding's Cache and as prefill's Source.
template <int kSize>
struct CachedHeads {
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = kSize;
  static constexpr int kKeys = kDecodeKeys;
  static constexpr int kWarpgroups = 1;
  static constexpr int kStages = 512 / kSize;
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

template <int kSize>
void decode(const GroupedAttentionArgs& args, const Rows& rows, const Workspace& workspace, cudaStream_t stream) {
  launch(rotate_and_append_kernel<kSize>, {rows.count, kThreads}, stream, args, rows, workspace);
  launch_decode(CachedHeads<kSize>(args, CachePolicy::kEvictFirst), workspace.queries.data, rows, workspace.split,
                args.scale, stream);
  merge_parts(workspace.split, rows, args.out, stream);
}

template <int kSize>
void prefill(const GroupedAttentionArgs& args, const Rows& rows, const Workspace& workspace, cudaStream_t stream) {
  launch(rotate_and_append_kernel<kSize>, {count_tokens(rows, args.limits), kThreads}, stream, args, rows, workspace);
  launch_prefill(CachedHeads<kSize>(args, CachePolicy::kNormal), workspace.queries,
                 {{rows}, args.shape.heads, args.scale, args.out, workspace.drawn_jobs}, stream);
}

Workspace workspace_of(const GroupedAttentionArgs& args) {
  invariant(args.shape.head_size == 64 || args.shape.head_size == 128, "grouped attention has heads of 64 or 128");
  Carver carver(args.workspace);
  return {carver, args.shape, args.limits};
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
  (args.shape.head_size == 64 ? decode<64> : decode<128>)(args, rows, workspace_of(args), stream);
}

void grouped_attention_prefill(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  if (rows.count == 0) return;
  (args.shape.head_size == 64 ? prefill<64> : prefill<128>)(args, rows, workspace_of(args), stream);
}

}  // namespace headrace::cuda
