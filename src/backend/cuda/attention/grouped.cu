// Grouped-query attention. One kernel normalises, rotates and appends; then decoding and prefill both read the pages.
#include <algorithm>
#include <type_traits>

#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/attention/rotation.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace attention {
namespace {

constexpr int kMostThreads = 512;

struct SplitWorkspace {
  bf16* queries;  // Rotated, and numbered as `split` does.
  Split split;

  SplitWorkspace(Carver& carver, const GroupedAttentionShape& shape, int tokens)
      : queries(carver.take<bf16>(int64_t{tokens} * shape.heads * shape.head_size)),
        split(Split::carve(carver, shape.heads, shape.kv_heads, shape.head_size, tokens, multiprocessor_count())) {}
};

struct WholeWorkspace {
  PerToken<bf16> queries;  // [heads][head_size], rotated
  int* drawn_jobs;

  WholeWorkspace(Carver& carver, const GroupedAttentionShape& shape, int tokens)
      : queries{carver.take<bf16>(int64_t{tokens} * shape.heads * shape.head_size), shape.heads * shape.head_size},
        drawn_jobs(carver.take<int>(1)) {}
};

// What rotate_and_append_kernel prepares for the attention that follows it. Any of it may be absent.
struct Handover {
  PerToken<bf16> queries;    // Those of the first key head, from the span's start on.
  int64_t group_stride = 0;  // To those of the next key head.
  Split split;
  int* drawn_jobs = nullptr;

  HEADRACE_PORTABLE bool has_queries() const { return queries.data != nullptr; }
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
  const bf16* key = nullptr;  // Of a value.
};

__device__ Head find_head(const GroupedAttentionArgs& args, int index, int token, int position, bf16* queries,
                          int64_t group_stride, bf16* cached) {
  const auto [heads, kv_heads, size] = args.shape;
  const int key = index - heads;
  const int value = key - kv_heads;
  if (key < 0) {
    const SmallDivisor group(SmallDivisor(kv_heads).quotient(heads));
    return {args.queries[token] + index * size,
            queries + group.quotient(index) * group_stride + group.remainder(index) * size, args.query_norm, true,
            temperature(args, position)};
  }
  if (value < 0) return {args.keys[token] + key * size, cached + key * size, args.key_norm, true};
  if (value >= kv_heads) return {};
  return {.from = args.values[token] + value * size, .to = cached + key * size, .key = args.keys[token] + value * size};
}

// A block takes some heads of the span's token number `index`, which lives at `place`. A thread takes two pieces of a
// head: either a piece that turns and its partners, or two that stay.
template <int kSize>
__device__ void rotate_and_append_token(const GroupedAttentionArgs& args, const Rows& rows, const Place& place,
                                        const Handover& handover, int index) {
  constexpr int kLanes = kSize / (2 * kPieceValues);
  __shared__ Rotation rotations[kSize / 2];
  const DeviceRow row = as_cached(rows.rows[place.row], args.cache.chunked);
  const int position = rows.rows[place.row].position + place.offset;
  bf16* cached =
      cached_token(args.cache, rows.pages + row.kv_pages, row.position + place.offset, 2 * args.shape.kv_heads * kSize);
  const int first_head = handover.has_queries() ? 0 : args.shape.heads;
  const Head head =
      find_head(args, first_head + (blockIdx.y * blockDim.x + threadIdx.x) / kLanes, row.first_token + place.offset,
                position, handover.queries[index], handover.group_stride, cached);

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
  // A NaN key spoils all that see it. A NaN value would also spoil the tokens before it, which weigh it with zero.
  if (head.key != nullptr && isnan(float{*head.key})) pieces[0] = pieces[1] = {};
  norm.apply(pieces);
  if (head.rotates && pair < pairs) rotate(pieces, rotations + pair);
  pieces[0].scale(head.factor);
  pieces[1].scale(head.factor);
  if (head.from != nullptr) {
    store_piece(head.to + columns[0], pieces[0].rounded());
    store_piece(head.to + columns[1], pieces[1].rounded());
  }
  __syncthreads();
}

// Without queries it lets no kernel start early, because attention reads the cache before it waits.
template <int kSize>
__global__ void __launch_bounds__(kMostThreads)
    rotate_and_append_kernel(const GroupedAttentionArgs args, const Batch batch, const Handover handover) {
  if (handover.has_queries()) let_next_kernel_start();
  const TokenSpan span = block_span_of(batch);
  const Split& split = handover.split;
  const int end = Split::checked_tokens(span, batch.rows.count);
  for (int index = static_cast<int>(blockIdx.x); index < end; index += static_cast<int>(gridDim.x)) {
    const Place place = find_token(batch.rows, span, index);
    if (place.row < batch.rows.count) {
      rotate_and_append_token<kSize>(args, batch.rows, place, handover, index);
    } else if (blockIdx.y == 0) {
      wait_for_earlier_kernels();
      split.mark_dead(index, static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x));
    }
  }
  if (!handover.has_queries()) __threadfence();
  if (blockIdx.x != 0 || blockIdx.y != 0 || threadIdx.x != 0) return;
  wait_for_earlier_kernels();
  if (split.span != nullptr) *split.span = span;
  if (handover.drawn_jobs != nullptr) *handover.drawn_jobs = 0;
}

template <int kSize>
void rotate_and_append(const GroupedAttentionArgs& args, const Batch& batch, const Handover& handover,
                       cudaStream_t stream) {
  const int heads = (handover.has_queries() ? args.shape.heads : 0) + 2 * args.shape.kv_heads;
  const int threads = round_up(heads * kSize / (2 * kPieceValues), kWarpSize);
  launch(rotate_and_append_kernel<kSize>,
         {dim3(batch.grid_tokens(), ceil_div(threads, kMostThreads)), std::min(threads, kMostThreads)}, stream, args,
         batch, handover);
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

  explicit CachedHeads(const GroupedAttentionArgs& args)
      : map(args.cache, 2 * args.shape.kv_heads * kSize),
        page_tokens(args.cache.arena.page_tokens),
        kv_heads(args.shape.kv_heads),
        group(args.shape.heads / kv_heads) {}

  __device__ void prefetch_map() const { map.prefetch_map(); }

  __device__ TilePlace place_of(const Page* pages, int kv_head, KeyRange keys) const {
    return KeyRun{.pages = pages, .first = keys.first, .count = keys.count}.in_page(page_tokens, kv_head * kSize);
  }

  __device__ TilePlace values_of(TilePlace keys) const {
    keys.column += kv_heads * kSize;
    return keys;
  }

  __device__ void load(Stage& stage, Mbarrier& barrier, const TilePlace& place, CachePolicy policy) const {
    map.load(&stage.key_tile, barrier, place, policy);
    map.load(&stage.value_tile, barrier, values_of(place), policy);
  }

  __device__ void load_keys(Tile<kKeys, kSize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&tile, barrier, run.in_page(page_tokens, run.head / group * kSize));
  }

  __device__ void load_values(Tile<kKeys, kSize>& tile, Mbarrier& barrier, const KeyRun& run) const {
    map.load(&tile, barrier, values_of(run.in_page(page_tokens, run.head / group * kSize)));
  }
};

template <int kSize>
void attend_split(const GroupedAttentionArgs& args, const Batch& batch, const AttentionMask& mask,
                  cudaStream_t stream) {
  invariant(batch.span.count <= most_split_tokens(args.limits), "the decoding tokens are within the step's limits");
  Carver carver(args.workspace);
  const auto [queries, split] = SplitWorkspace(carver, args.shape, batch.span.count);
  rotate_and_append<kSize>(args, batch,
                           {.queries = {queries, int64_t{split.first_query(0, 1)} * kSize},
                            .group_stride = int64_t{split.first_query(1, 0)} * kSize,
                            .split = split},
                           stream);
  launch_decode(CachedHeads<kSize>(args), queries, Sight(batch, args.cache.chunked, mask), split, args.scale, stream);
  merge_parts(split, batch, {args.out, args.gates}, stream);
}

template <int kSize>
void attend_whole(const GroupedAttentionArgs& args, const Batch& batch, cudaStream_t stream) {
  Carver carver(args.workspace);
  const auto [queries, drawn_jobs] = WholeWorkspace(carver, args.shape, args.limits.tokens);
  const CachedHeads<kSize> source(args);
  rotate_and_append<kSize>(args, batch,
                           {.queries = {queries[batch.span.first], queries.stride},
                            .group_stride = source.group * kSize,
                            .drawn_jobs = drawn_jobs},
                           stream);
  const Pass pass{.rows = batch.rows, .chunked = args.cache.chunked};
  launch_prefill(source, queries, {pass, args.shape.heads, args.scale, args.gates, args.out, drawn_jobs}, stream);
}

// Calls run(size) with the head size as a constant, if there are rows.
template <typename Run>
void dispatch(const GroupedAttentionArgs& args, const Rows& rows, const Run& run) {
  invariant(args.rotary_pairs % kPieceValues == 0 && 2 * args.rotary_pairs <= args.shape.head_size,
            "the rotated channels are whole pieces of a head");
  if (rows.count == 0) return;
  if (args.shape.head_size == 64) return run(std::integral_constant<int, 64>{});
  if (args.shape.head_size == 128) return run(std::integral_constant<int, 128>{});
  if (args.shape.head_size == 256) return run(std::integral_constant<int, 256>{});
  broken_invariant("grouped attention has heads of 64, 128 or 256");
}

}  // namespace
}  // namespace attention

size_t grouped_attention_workspace_bytes(const GroupedAttentionShape& shape, const StepLimits& limits) {
  using namespace attention;
  Carver split_carver, whole_carver;
  const SplitWorkspace split(split_carver, shape, most_split_tokens(limits));
  const WholeWorkspace whole(whole_carver, shape, limits.tokens);
  return std::max(split_carver.bytes(), whole_carver.bytes());
}

void grouped_attention_decode(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  dispatch(args, rows, [&]<int kSize>(std::integral_constant<int, kSize>) {
    attend_split<kSize>(args, Batch::of(rows), args.mask, stream);
  });
}

void grouped_attention_prefill(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  dispatch(args, rows, [&]<int kSize>(std::integral_constant<int, kSize>) {
    const Costs costs = Costs::of_grouped(args.shape.heads, args.shape.kv_heads, kSize);
    for (const PrefillRun& run : plan_prefill(rows, args.limits, costs, multiprocessor_count())) {
      run.splits ? attend_split<kSize>(args, run.batch, {}, stream) : attend_whole<kSize>(args, run.batch, stream);
    }
  });
}

void grouped_attention_append(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace attention;
  dispatch(args, rows, [&]<int kSize>(std::integral_constant<int, kSize>) {
    rotate_and_append<kSize>(args, Batch::of(rows), {}, stream);
  });
}

}  // namespace headrace::cuda
