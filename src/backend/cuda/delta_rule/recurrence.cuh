// The recurrence token by token, on a state that a block holds in registers, and the ring's bookkeeping around it.
// Rounding is spelled out, so that the state's bits depend neither on the kernel nor on when a checkpoint is written.
#pragma once

#include "backend/cuda/delta_rule/numerics.cuh"

namespace headrace::cuda::delta_rule {

// One head of a token, in shared memory: the query and key before their scales, the value, and exp(g).
struct alignas(16) Token {
  float parts[kParts][kHeadSize];
  float4 squares[2];  // Of the query and the key: one sum for each 32 channels.
  float beta;

  __device__ float total_squares(Part part) const {
    return (squares[part].x + squares[part].y) + (squares[part].z + squares[part].w);
  }
};

// By one warp. StateTile::advance() writes the rest of the record.
__device__ inline void record_keys(const Token& token, Record& record) {
  const auto copy = [lane = lane_index()](const float* from, float* to) {
    reinterpret_cast<float4*>(in_global(to))[lane] = reinterpret_cast<const float4*>(from)[lane];
  };
  copy(token.parts[kDecay], record.decay);
  copy(token.parts[kKey], record.key);
}

// A thread's part of one head's state. Each kLanes threads, kStride apart, share kValues consecutive values and split
// the keys. With a stride of 2 neighbours read the same keys, which halves the load on shared memory, but a state that
// lies there is read with bank conflicts.
template <int kValues, int kStride>
class StateTile {
 public:
  static constexpr int kLanes = 16;

  __device__ explicit StateTile(int first_of_block)
      : first_(first_of_block + (threadIdx.x / kSpan * kStride + threadIdx.x % kStride) * kValues) {}

  // The value whose outputs the thread gets, if it gets any. kLanes / kValues / 2 threads do, numbered by copy_index().
  __device__ int own_value() const { return first_ + lane() / kCopies; }
  __device__ static unsigned copy_index() { return lane() % (kCopies / 2); }

  __device__ void clear() {
    for_each([](float4& keys, int) { keys = {}; });
  }

  __device__ void load(const void* state, Type type) {
    if (type == Type::kFloat32) {
      const auto* runs = static_cast<const float4*>(state) + first_run();
      return for_each([&](float4& keys, int offset) { keys = runs[offset]; });
    }
    const auto* runs = static_cast<const uint2*>(state) + first_run();
    for_each([&](float4& keys, int offset) {
      const uint2 run = runs[offset];
      keys = {unpack_bf16(run.x).x, unpack_bf16(run.x).y, unpack_bf16(run.y).x, unpack_bf16(run.y).y};
    });
  }

  // To global memory, unless `state` is null.
  __device__ void store(void* state, Type type) {
    if (state != nullptr) write(in_global(state), type);
  }

  __device__ void write(void* state, Type type) {
    if (type == Type::kFloat32) {
      auto* runs = static_cast<float4*>(state) + first_run();
      return for_each([&](float4 keys, int offset) { runs[offset] = keys; });
    }
    auto* runs = static_cast<uint2*>(state) + first_run();
    for_each([&](float4 keys, int offset) { runs[offset] = {pack_bf16(keys.x, keys.y), pack_bf16(keys.z, keys.w)}; });
  }

  __device__ void replay(const Record* records, int count) {
#pragma unroll 2
    for (const Record* record = records; record < records + count; ++record) {
      const auto corrections = *reinterpret_cast<const Corrections*>(record->correction + first_);
      decay(Keys::load(record->decay));
      correct(Keys::load(record->key), corrections);
    }
  }

  // Takes the state through up to kTokens tokens, and leaves their corrections in `records` unless that is null. Calls
  // after(t) while the state is that after token t, and in the end emit(t, the output of own_value()).
  //
  // A token's query is summed over the lanes along with the next token's key, so that each waits for only one sum.
  template <int kTokens, typename Emit, typename After>
  __device__ void advance(const Token* tokens, int count, Normalizer normalizer, Record* records, const Emit& emit,
                          const After& after) {
    const Token& own = tokens[lane() % kTokens];  // Each lane works out the scales of one token.
    const float own_key_scale = normalizer.key(own.total_squares(kKey));
    const float own_query_scale = normalizer.query(own.total_squares(kQuery));
    const bool has_outputs = lane() % kCopies >= kCopies / 2;
    float by_query[kValues] = {};
    float results[kTokens + 1] = {};  // Of token t: its correction, or in lanes with outputs the output before it.
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= count) break;
      const auto& parts = tokens[t].parts;
      const float key_scale = kTokens == 1 ? own_key_scale : from_lane(t, own_key_scale);
      const Keys key = Keys::load(parts[kKey]);
      decay(Keys::load(parts[kDecay]));
      float sums[2 * kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i) sums[2 * i] = rows_[i].dot(key), sums[2 * i + 1] = by_query[i];
      const float sum = scatter_sums<kLanes, kStride>(sums);
      const float error = __fmaf_rn(-key_scale, sum, parts[kValue][own_value()]);
      const float correction = __fmul_rn(__fmul_rn(tokens[t].beta, key_scale), error);
      Corrections corrections;
#pragma unroll
      for (int i = 0; i < kValues; ++i) corrections.of[i] = from_lane(i * kCopies, correction);
      correct(key, corrections);
      const Keys query = Keys::load(parts[kQuery]);
#pragma unroll
      for (int i = 0; i < kValues; ++i) by_query[i] = rows_[i].dot(query);
      results[t] = has_outputs ? sum : correction;
      after(t);
    }
    const float last = scatter_sums<kLanes, kStride>(by_query);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float query_scale = kTokens == 1 ? own_query_scale : from_lane(t, own_query_scale);
      if (t < count && has_outputs) emit(t, query_scale * (t + 1 < count && t + 1 < kTokens ? results[t + 1] : last));
      if (t < count && !has_outputs && records != nullptr) in_global(records)[t].correction[own_value()] = results[t];
    }
  }

  template <int kTokens, typename Emit>
  __device__ void advance(const Token* tokens, int count, Normalizer normalizer, Record* records, const Emit& emit) {
    advance<kTokens>(tokens, count, normalizer, records, emit, [](int) {});
  }

 private:
  static constexpr int kSpan = kLanes * kStride;
  static constexpr int kCopies = kLanes / kValues;
  static constexpr int kRuns = kHeadSize / 4 / kLanes;  // Of four keys.

  struct alignas(4 * kValues) Corrections {
    float of[kValues];
  };

  // The lane's part of a vector over the keys.
  struct Keys {
    float4 runs[kRuns];

    __device__ static Keys load(const float* vector) {
      Keys keys;
#pragma unroll
      for (int j = 0; j < kRuns; ++j) keys.runs[j] = reinterpret_cast<const float4*>(vector)[j * kLanes + lane()];
      return keys;
    }

    __device__ float dot(const Keys& other) const {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kRuns; ++j) {
        const float4 s = runs[j];
        const float4 x = other.runs[j];
        sum = __fmaf_rn(s.w, x.w, __fmaf_rn(s.z, x.z, __fmaf_rn(s.y, x.y, __fmaf_rn(s.x, x.x, sum))));
      }
      return sum;
    }
  };

  __device__ static unsigned lane() { return threadIdx.x / kStride % kLanes; }

  __device__ static float from_lane(int other, float value) {
    return __shfl_sync(kAllLanes, value, other * kStride + threadIdx.x % kStride, kSpan);
  }

  __device__ unsigned first_run() const { return first_ * (kHeadSize / 4) + lane(); }

  // Calls visit(a run of keys, how many runs after first_run() it lies in memory).
  template <typename Visit>
  __device__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kValues * kRuns; ++i) visit(rows_[i / kRuns].runs[i % kRuns], i * kLanes);
  }

  __device__ void decay(const Keys& factors) {
    for_each([&](float4& s, int offset) {
      const float4 a = factors.runs[offset / kLanes % kRuns];
      s = {__fmul_rn(s.x, a.x), __fmul_rn(s.y, a.y), __fmul_rn(s.z, a.z), __fmul_rn(s.w, a.w)};
    });
  }

  __device__ void correct(const Keys& key, const Corrections& corrections) {
    for_each([&](float4& s, int offset) {
      const float4 k = key.runs[offset / kLanes % kRuns];
      const float u = corrections.of[offset / kLanes / kRuns];
      s = {__fmaf_rn(u, k.x, s.x), __fmaf_rn(u, k.y, s.y), __fmaf_rn(u, k.z, s.z), __fmaf_rn(u, k.w, s.w)};
    });
  }

  Keys rows_[kValues];
  unsigned first_;
};

// A row, and how far one head's checkpoint lags behind it.
struct HeadRow : Row {
  int lag = 0;
};

// What one head of a row writes to its slot. The header, and the keys of the records, may be written only once every
// block of the head has read the ring.
struct HeadWrites {
  std::byte* before = nullptr;  // Where the state goes before the first token, or after the last.
  std::byte* after = nullptr;
  Record* records = nullptr;
  Ring* emptied = nullptr;  // It gets a header for this position.
  int32_t position = 0;

  __device__ static HeadWrites of(const HeadRow& row, StateLayout layout, int head) {
    if (!row.to) return {};
    std::byte* state = layout.state(row.to, head);
    if (row.to.rings == nullptr) return {.after = state};
    Ring& ring = row.to.rings[head];
    if (!row.defers()) return {.after = state, .emptied = &ring, .position = row.position + row.token_count};
    if (!row.folds(row.lag)) return {.records = ring.records + row.lag};
    return {.before = state, .records = ring.records, .emptied = &ring, .position = row.position};
  }

  // By one thread.
  __device__ void write_header() const {
    if (emptied != nullptr) empty_ring(*emptied, position);
  }
};

}  // namespace headrace::cuda::delta_rule
