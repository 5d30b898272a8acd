// Finding one's way among the step's rows, and the 16-byte pieces in which tokens are moved.
#pragma once

#include <climits>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/batch.h"
#include "backend/cuda/runtime/math.cuh"

namespace headrace::cuda::attention {

// Divides numbers from 0 to 2^20 in a tenth of the instructions that `/` takes. A block's first load waits for them.
class SmallDivisor {
 public:
  __device__ explicit SmallDivisor(int value = 1) : value_(value), inverse_(inverse(value)) {}

  __device__ int value() const { return value_; }
  __device__ int quotient(int number) const { return static_cast<int>((static_cast<float>(number) + 0.5F) * inverse_); }
  __device__ int remainder(int number) const { return number - quotient(number) * value_; }
  __device__ int ceiling(int number) const { return quotient(number + value_ - 1); }

 private:
  __device__ static float inverse(int value) { return __fdividef(1, static_cast<float>(value)); }

  int value_;
  float inverse_;
};

// The row as a cache sees it: a chunk is a sequence of its own.
__device__ inline DeviceRow as_cached(const DeviceRow& row, bool chunked) {
  return {.first_token = row.first_token,
          .token_count = row.token_count,
          .position = chunked ? row.chunk_position : row.position,
          .kv_pages = chunked ? row.chunk_pages : row.kv_pages};
}

// The keys that a row has once its tokens are appended. A dead row has none.
HEADRACE_PORTABLE int key_count(const DeviceRow& row) {
  return row.token_count > 0 ? row.position + row.token_count : 0;
}

// The sum of size_of(row) over the rows before `end`. A whole warp calls it with the same arguments.
template <typename SizeOf>
__device__ inline int sum_over_rows(int end, const SizeOf& size_of) {
  int sum = 0;
#pragma unroll 4
  for (int row = lane_index(); row < end; row += kWarpSize) sum += size_of(row);
  return __reduce_add_sync(kAllLanes, sum);
}

__device__ inline int sum_of_earlier_lanes(int value) {
  int sum = value;
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, offset);
    if (lane_index() >= offset) sum += earlier;
  }
  return sum - value;
}

struct Place {
  int row = 0;
  int offset = 0;
};

// Lays `rows` rows of size_of(row) items end to end, and finds item `index`. Past the last item, the place's row is
// `rows`. A whole warp calls it with the same arguments.
template <typename SizeOf>
__device__ inline Place locate(int rows, int index, const SizeOf& size_of) {
  const int lane = lane_index();
  for (int first = 0; first < rows; first += kWarpSize) {
    const int size = first + lane < rows ? size_of(first + lane) : 0;
    const int total = __reduce_add_sync(kAllLanes, size);
    if (index < total) {
      const int start = sum_of_earlier_lanes(size);
      const int found = __popc(__ballot_sync(kAllLanes, start + size <= index));
      return {first + found, index - __shfl_sync(kAllLanes, start, found)};
    }
    index -= total;
  }
  return {rows, 0};
}

// The first and the end of some live rows' tokens.
struct TokenBounds {
  int first = INT_MAX;
  int end = 0;

  // Of every `stride`-th row, from `row` on.
  __device__ static TokenBounds of(const Rows& rows, int row, int stride) {
    TokenBounds bounds;
#pragma unroll 4
    for (; row < rows.count; row += stride) {
      const int token = rows.rows[row].first_token;
      const int count = rows.rows[row].token_count;
      bounds.first = min(bounds.first, count > 0 ? token : INT_MAX);
      bounds.end = max(bounds.end, count > 0 ? token + count : 0);
    }
    return bounds;
  }

  __device__ TokenBounds over_warp() const {
    return {__reduce_min_sync(kAllLanes, first), __reduce_max_sync(kAllLanes, end)};
  }
  __device__ TokenSpan span() const { return {min(first, end), end - min(first, end)}; }
};

// Empty if all rows are dead. A whole warp calls it.
__device__ inline TokenSpan span_of(const Batch& batch) {
  if (batch.rows.host_rows != nullptr) return batch.span;
  return TokenBounds::of(batch.rows, lane_index(), kWarpSize).over_warp().span();
}

// The same, for a whole block that calls it once. Its warps divide the rows, if they are many.
__device__ inline TokenSpan block_span_of(const Batch& batch) {
  __shared__ int2 of_warps[kWarpSize];
  if (batch.rows.host_rows != nullptr) return batch.span;
  const bool divides = batch.rows.count > kWarpSize;
  const int thread = divides ? static_cast<int>(threadIdx.x) : lane_index();
  const int threads = static_cast<int>(blockDim.x);
  const TokenBounds mine = TokenBounds::of(batch.rows, thread, threads).over_warp();
  if (!divides) return mine.span();
  if (lane_index() == 0) of_warps[thread / kWarpSize] = {mine.first, mine.end};
  __syncthreads();
  const int2 theirs = of_warps[min(lane_index(), threads / kWarpSize - 1)];
  return TokenBounds{theirs.x, theirs.y}.over_warp().span();
}

// Whether a block that starts at the span's token number `index` had better leave at once. Those that likely have work
// do not lose time by looking. A whole warp calls it.
__device__ inline bool is_spare(const Batch& batch, int index) {
  return index >= batch.rows.count && index >= span_of(batch).count;
}

// Finds the span's token number `index`. If it is dead, the place's row is the number of rows. The search starts where
// rows of equal length would have it. A whole warp calls it with the same arguments.
__device__ inline Place find_token(const Rows& rows, TokenSpan span, int index) {
  const int guess = SmallDivisor(rows.max_row_tokens).quotient(index);
  const SmallDivisor count(rows.count);
  for (int first = 0; first < rows.count; first += kWarpSize) {
    const int row = count.remainder(guess + first + lane_index());
    const unsigned offset = static_cast<unsigned>(span.first + index) - rows.rows[row].first_token;
    const int finder = __ffs(__ballot_sync(kAllLanes, offset < static_cast<unsigned>(rows.rows[row].token_count))) - 1;
    if (finder < 0) continue;
    return {__shfl_sync(kAllLanes, row, finder), static_cast<int>(__shfl_sync(kAllLanes, offset, finder))};
  }
  return {rows.count, 0};
}

// What is cached for `position` of the row whose list of pages is given.
__device__ inline bf16* cached_token(const KvCache& cache, const Page* pages, int position, int cached_values) {
  const int page_tokens = cache.arena.page_tokens;
  return cache.arena.at<bf16>(pages[position / page_tokens], cache.offset) + position % page_tokens * cached_values;
}

inline constexpr int kPieceValues = 8;

__device__ inline uint4 load_piece(const bf16* from) { return *reinterpret_cast<const uint4*>(from); }

// To global memory. The compiler may split a plain assignment into four stores.
__device__ inline void store_piece(bf16* to, uint4 piece) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(piece.x),
               "r"(piece.y), "r"(piece.z), "r"(piece.w)
               : "memory");
}

// A piece in fp32.
struct alignas(16) Floats {
  float values[kPieceValues];

  __device__ static Floats of(uint4 piece) {
    const float2 x = unpack_bf16(piece.x);
    const float2 y = unpack_bf16(piece.y);
    const float2 z = unpack_bf16(piece.z);
    const float2 w = unpack_bf16(piece.w);
    return {{x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y}};
  }

  // `from` is 16-byte aligned.
  __device__ static Floats load(const float* from) {
    const float4 low = reinterpret_cast<const float4*>(from)[0];
    const float4 high = reinterpret_cast<const float4*>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ uint4 rounded() const {
    return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]), pack_bf16(values[4], values[5]),
            pack_bf16(values[6], values[7])};
  }

  __device__ void add(const Floats& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) values[i] += factor * other.values[i];
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }
};

// piece * sigmoid(gate)
__device__ inline uint4 gated(uint4 piece, uint4 gate) {
  Floats result = Floats::of(piece);
  const Floats gates = Floats::of(gate);
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) result.values[i] *= sigmoid(gates.values[i]);
  return result.rounded();
}

// An RMS norm of vectors that kLanes lanes hold, each in two pieces. Without weights it changes nothing.
template <int kLanes>
class PieceNorm {
 public:
  __device__ PieceNorm(const Norm& norm, int first_column, int second_column)
      : exists_(norm.weight != nullptr), epsilon_(norm.epsilon) {
    if (!exists_) return;
    weights_[0] = Floats::load(norm.weight + first_column);
    weights_[1] = Floats::load(norm.weight + second_column);
  }

  // Whole warps call it.
  __device__ void apply(Floats (&pieces)[2]) const {
    float squares = 0;
#pragma unroll
    for (const Floats& piece : pieces) {
#pragma unroll
      for (const float value : piece.values) squares += value * value;
    }
    const float factor = rsqrtf(warp_sum<kLanes>(squares) / (2 * kLanes * kPieceValues) + epsilon_);
    if (!exists_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kPieceValues; ++i) pieces[half].values[i] *= factor * weights_[half].values[i];
    }
  }

 private:
  bool exists_;
  float epsilon_;
  Floats weights_[2] = {};
};

}  // namespace headrace::cuda::attention
