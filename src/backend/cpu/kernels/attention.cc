#include "backend/cpu/kernels/attention.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/attention.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
struct Tile {
  T* keys;
  T* values;  // Null if they are in the keys.
};

template <typename T>
Tile<T> tile_at(const KvCache& cache, int position, int kv_head) {
  const AttentionShape& shape = cache.shape;
  const int head_values = kTileTokens * (shape.key_size + (shape.values_in_keys ? 0 : shape.value_size));
  T* page = reinterpret_cast<T*>(cache.base + index_of(cache.pages[position / cache.page_tokens]) * cache.page_bytes);
  T* keys = page + (position % cache.page_tokens / kTileTokens * shape.kv_heads + kv_head) * head_values;
  return {keys, shape.values_in_keys ? nullptr : keys + kTileTokens * shape.key_size};
}

template <typename T>
void append_token(const AttentionShape& shape, Tile<T> tile, int slot, const float* key, const float* value) {
  for (int i = 0; i < shape.key_size; ++i) tile.keys[panel_index<T>(i, slot)] = hwy::ConvertScalarTo<T>(key[i]);
  if (shape.values_in_keys) return;
  T* values = tile.values + panel_index<T>(slot, 0, shape.value_size);
  for (int i = 0; i < shape.value_size; ++i) values[panel_index<T>(0, i)] = hwy::ConvertScalarTo<T>(value[i]);
}

template <typename T>
void append_as(const KvCache& cache, int position, int tokens, Rows keys, Rows values) {
  static constexpr float kZeros[Workspace::kDepth] = {};
  const AttentionShape& shape = cache.shape;
  const int first = position % kTileTokens;
  for (int head = 0; head < shape.kv_heads; ++head) {
    const Tile<T> tile = tile_at<T>(cache, position, head);
    for (int i = 0; i < tokens; ++i) {
      const float* key = keys[i] + head * shape.key_size;
      if (const int last = shape.key_size - 1; std::isnan(key[last])) {
        // That channel spoils all that see the token. A NaN value would also spoil those before, which weigh it with 0.
        append_token(shape, tile, first + i, kZeros, kZeros);
        tile.keys[panel_index<T>(last, first + i)] = hwy::ConvertScalarTo<T>(key[last]);
      } else {
        append_token(shape, tile, first + i, key, values[i] + head * shape.value_size);
      }
    }
    // Values are multiplied two tokens at a time, so the last one's partner must be a number.
    if ((first + tokens) % 2 == 1) append_token(shape, tile, first + tokens, kZeros, kZeros);
  }
}

// A tile has the outputs of each step side by side.
Strips strips_of(const void* panel, int width) {
  return {static_cast<const std::byte*>(panel), kStripWidth * sizeof(float), width * int64_t{sizeof(float)}};
}

// A panel with so many inputs, as equal parts to be fetched side by side.
template <typename T>
Strips parts_of(const T* panel, int depth) {
  return {reinterpret_cast<const std::byte*>(panel), depth * int64_t{kStripWidth * sizeof(T)},
          kStripWidth * sizeof(float)};
}

// Turns the leading channels of a tile's keys into a panel of values.
template <typename T>
const T* transpose_keys(const T* keys, int tokens, int value_size, T* values) {
  constexpr int kGroup = 4 / sizeof(T);
  for (int token = 0; token < tokens; token += kGroup) {
    for (int channel = 0; channel < value_size; channel += kGroup) {
      const T* from = keys + channel * kTileTokens + token * kGroup;
      T* to = values + token * value_size + channel * kGroup;
      HWY_UNROLL(4)
      for (int i = 0; i < kGroup * kGroup; ++i) to[i] = from[i % kGroup * kGroup + i / kGroup];
    }
  }
  return values;
}

// A softmax that takes its scores a tile at a time.
struct RunningSoftmax {
  float largest = -INFINITY;
  float total = 0;

  // Replaces the scores by their weights, and rescales the weighted `sums` to match. Scores outside [first, end), which
  // is not empty, may be anything, and get the weight zero.
  HWY_INLINE void add(float* scores, int first, int end, std::span<float> sums) {
    if (first > 0) std::fill(scores, scores + first, -INFINITY);
    if (end < kTileTokens) std::fill(scores + end, scores + kTileTokens, -INFINITY);
    Vector maximum = splat(largest);
    HWY_UNROLL(8)
    for (int i = 0; i < kTileTokens; i += kLanes) maximum = hn::Max(maximum, load(scores + i));
    if (!hn::AllTrue(Floats(), hn::Le(maximum, splat(largest)))) {
      const float raised = hn::ReduceMax(Floats(), maximum);
      const Vector factor = exponential(splat(largest - raised));
      for (size_t i = 0; i < sums.size(); i += kLanes) store(hn::Mul(load(&sums[i]), factor), &sums[i]);
      total *= hn::GetLane(factor);
      largest = raised;
    }
    Vector sum = splat(0);
    HWY_UNROLL(4)
    for (int i = 0; i < kTileTokens; i += kLanes) {
      const Vector weights = exponential(hn::Sub(load(scores + i), splat(largest)));
      store(weights, scores + i);
      sum = hn::Add(sum, weights);
    }
    total += hn::ReduceSum(Floats(), sum);
  }
};

// The positions that a query sees. Neither bound falls from one query to the next.
struct Range {
  int first, end;
};

Range range_of(const Queries& queries, int token) {
  const int position = queries.position + token;
  const int end = queries.sight.causal ? position + 1 : queries.position + queries.tokens;
  const int window = queries.sight.window;
  if (window == 0) return {0, end};
  return {std::max(position + 1 - window, 0), position + std::min(end - position, window)};
}

template <typename T>
void attend_as(const KvCache& cache, const Queries& queries, Workspace& workspace) {
  const AttentionShape& shape = cache.shape;
  const int group = shape.heads / shape.kv_heads;
  const auto head_of = [&](Rows rows, int row, int size) {
    return rows[(queries.first + row) / group] + (queries.kv_head * group + (queries.first + row) % group) * size;
  };
  const int stride = operand_stride(shape.key_size);
  auto* operands = reinterpret_cast<Operand<T>*>(workspace.operands);
  const Rows scores{workspace.scores, kTileTokens};
  const Rows sums{workspace.sums, round_up(shape.value_size, kPanelWidth)};
  RunningSoftmax softmax[Workspace::kRows];
  Range seen[Workspace::kRows];

  for (int row = 0; row < queries.count; ++row) {
    to_operands(head_of(queries.in, row, shape.key_size), shape.key_size, operands + row * stride);
    seen[row] = range_of(queries, (queries.first + row) / group);
  }
  std::fill_n(sums.data, queries.count * sums.stride, 0.0F);

  const int end = seen[queries.count - 1].end;
  int first_row = 0;  // The queries that see some of the tile.
  int end_row = 0;
  for (int start = seen[0].first / kTileTokens * kTileTokens; start < end; start += kTileTokens) {
    while (seen[first_row].end <= start) ++first_row;
    while (end_row < queries.count && seen[end_row].first < start + kTileTokens) ++end_row;
    const Tile<T> tile = tile_at<T>(cache, start, queries.kv_head);
    const Tile<T> next = start + kTileTokens < end ? tile_at<T>(cache, start + kTileTokens, queries.kv_head) : tile;
    const int tokens = std::min(kTileTokens, end - start);
    multiply_panel<T>({.operands = operands,
                       .operand_stride = stride,
                       .panel = strips_of(tile.keys, kTileTokens),
                       .depth = shape.key_size,
                       .scale = shape.scale,
                       .out = scores,
                       .next = parts_of(next.keys, shape.key_size)},
                      first_row, end_row);
    for (int row = first_row; row < end_row; ++row) {
      softmax[row].add(scores[row], seen[row].first - start, seen[row].end - start,
                       {sums[row], static_cast<size_t>(sums.stride)});
      if constexpr (!std::is_same_v<Operand<T>, float>) {
        to_operands(scores[row], kTileTokens, reinterpret_cast<Operand<T>*>(scores[row]));
      }
    }
    const T* values = shape.values_in_keys
                          ? transpose_keys(tile.keys, tokens, shape.value_size, reinterpret_cast<T*>(workspace.panel))
                          : tile.values;
    for (int channel = 0; channel < shape.value_size; channel += kPanelWidth) {
      multiply_panel<T>(
          {.operands = reinterpret_cast<const Operand<T>*>(scores.data),
           .operand_stride = kTileTokens * sizeof(float) / sizeof(Operand<T>),
           .panel = strips_of(values + panel_index<T>(0, channel), shape.value_size),
           .depth = tokens,
           .accumulates = true,
           .out = sums.from(0, channel),
           .next = parts_of(shape.values_in_keys ? values : next.values + channel * kTileTokens, kTileTokens)},
          first_row, end_row);
    }
  }

  for (int row = 0; row < queries.count; ++row) {
    float* out = head_of(queries.out, row, shape.value_size);
    for (int i = 0; i < shape.value_size; i += kLanes) {
      store_some(hn::Div(load(sums[row] + i), splat(softmax[row].total)), out + i, shape.value_size - i);
    }
  }
}

void append(const KvCache& cache, int position, int tokens, Rows keys, Rows values) {
  (cache.dtype == DType::kFloat32 ? append_as<float> : append_as<BFloat16>)(cache, position, tokens, keys, values);
}

void attend(const KvCache& cache, const Queries& queries, Workspace& workspace) {
  (cache.dtype == DType::kFloat32 ? attend_as<float> : attend_as<BFloat16>)(cache, queries, workspace);
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(append);
HWY_EXPORT(attend);

void append(const KvCache& cache, int position, int tokens, Rows keys, Rows values) {
  HWY_DYNAMIC_DISPATCH(append)(cache, position, tokens, keys, values);
}

void attend(const KvCache& cache, const Queries& queries, Workspace& workspace) {
  HWY_DYNAMIC_DISPATCH(attend)(cache, queries, workspace);
}

}  // namespace headrace::cpu
#endif
