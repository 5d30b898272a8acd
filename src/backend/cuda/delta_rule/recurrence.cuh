// The recurrence token by token, on a state that a block holds in registers, and the ring's bookkeeping around it.
// Rounding is spelled out, so that the state's bits depend neither on the kernel nor on when a checkpoint is written.
#pragma once

#include "backend/cuda/delta_rule/numerics.cuh"

namespace headrace::cuda::delta_rule {

// One head of a token, in shared memory: the query and key before their scales, the value, and exp(g).
struct alignas(16) Token {
  float parts[kParts][kHeadSize];
};

struct TokenScalars {
  float query_scale, key_scale, beta;
};

// A thread's part of one head's state. Each kLanes threads share kValues consecutive values, and split the keys.
template <int kValues>
class StateTile {
 public:
  static constexpr int kLanes = 16;

  __device__ explicit StateTile(int first_of_block) : first_(first_of_block + threadIdx.x / kLanes * kValues) {}

  // The value of which step() returns the output. kLanes / kValues threads have each, and one of them owns it.
  __device__ int own_value() const { return first_ + lane() / kCopies; }
  __device__ static bool is_owner() { return lane() % kCopies == 0; }
  __device__ static unsigned copy_index() { return lane() % kCopies; }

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

  __device__ void store(void* state, Type type) {
    if (type == Type::kFloat32) {
      auto* runs = static_cast<float4*>(state) + first_run();
      return for_each([&](float4 keys, int offset) { runs[offset] = keys; });
    }
    auto* runs = static_cast<uint2*>(state) + first_run();
    for_each([&](float4 keys, int offset) { runs[offset] = {pack_bf16(keys.x, keys.y), pack_bf16(keys.z, keys.w)}; });
  }

  __device__ void replay(const Record* records, int count) {
#pragma unroll 1
    for (const Record* record = records; record < records + count; ++record) {
      const auto corrections = *reinterpret_cast<const Corrections*>(record->correction + first_);
      decay(Keys::load(record->decay));
      correct(Keys::load(record->key), corrections);
    }
  }

  // Returns the output of own_value(), and leaves the token in `record` unless that is null.
  __device__ float step(const Token& token, TokenScalars scalars, Record* record) {
    const Keys factors = Keys::load(token.parts[kDecay]);
    const Keys key = Keys::load(token.parts[kKey]);
    const Keys query = Keys::load(token.parts[kQuery]);
    decay(factors);
    const float error = __fmaf_rn(-scalars.key_scale, times(key), token.parts[kValue][own_value()]);
    const float correction = __fmul_rn(__fmul_rn(scalars.beta, scalars.key_scale), error);
    Corrections corrections;
#pragma unroll
    for (int i = 0; i < kValues; ++i) corrections.of[i] = __shfl_sync(kAllLanes, correction, i * kCopies, kLanes);
    correct(key, corrections);
    if (record != nullptr && is_owner()) in_global(record)->correction[own_value()] = correction;
    if (record != nullptr && first_ == 0) factors.store(in_global(record)->decay), key.store(in_global(record)->key);
    return scalars.query_scale * times(query);
  }

 private:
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

    __device__ void store(float* vector) const {
#pragma unroll
      for (int j = 0; j < kRuns; ++j) reinterpret_cast<float4*>(vector)[j * kLanes + lane()] = runs[j];
    }
  };

  __device__ static unsigned lane() { return threadIdx.x % kLanes; }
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

  // Entry own_value() of the state times the vector.
  __device__ float times(const Keys& vector) {
    float sums[kValues] = {};
    for_each([&](float4 s, int offset) {
      const float4 x = vector.runs[offset / kLanes % kRuns];
      float& sum = sums[offset / kLanes / kRuns];
      sum = __fmaf_rn(s.w, x.w, __fmaf_rn(s.z, x.z, __fmaf_rn(s.y, x.y, __fmaf_rn(s.x, x.x, sum))));
    });
    return scatter_sums<kLanes>(sums);
  }

  // The same additions as warp_sum() of each, but at every stage a lane hands half of its sums over.
  template <int kWidth, int kCount>
  __device__ static float scatter_sums(const float (&sums)[kCount]) {
    if constexpr (kCount == 1) {
      return warp_sum<kWidth>(sums[0]);
    } else {
      const bool upper = (threadIdx.x & kWidth / 2) != 0;
      float kept[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float low = sums[i];
        const float high = sums[i + kCount / 2];
        kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kWidth / 2);
      }
      return scatter_sums<kWidth / 2>(kept);
    }
  }

  Keys rows_[kValues];
  unsigned first_;
};

// A row, and how far one head's checkpoint lags behind it.
struct HeadRow : Row {
  int lag = 0;

  __device__ static HeadRow of(const Row& row, int head) { return {row, row.pending(head)}; }

  // Before the first token, once every block of the head has read the slot. Returns where the tokens' records go.
  template <typename Tile>
  __device__ Record* begin(Tile& state, StateLayout layout, int head) const {
    if (!defers()) return nullptr;
    if (!folds(lag)) return to.rings[head].records + lag;
    write_checkpoint(state, layout, head, position);
    return to.rings[head].records;
  }

  // After the last token.
  template <typename Tile>
  __device__ void end(Tile& state, StateLayout layout, int head) const {
    if (to && !defers()) write_checkpoint(state, layout, head, position + token_count);
  }

 private:
  template <typename Tile>
  __device__ void write_checkpoint(Tile& state, StateLayout layout, int head, int at) const {
    state.store(layout.state(to, head), layout.type);
    if (to.rings != nullptr && state.own_value() == 0) in_global(to.rings)[head].position = at;
  }
};

}  // namespace headrace::cuda::delta_rule
