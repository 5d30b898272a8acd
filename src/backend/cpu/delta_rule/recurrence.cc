#include "backend/cpu/delta_rule/recurrence.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/delta_rule/recurrence.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::delta_rule::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;
using headrace::delta_rule::Decay;
using headrace::delta_rule::TokenArray;

// Calls `function` with `data` as a pointer to its elements.
template <typename Void, typename Function>
HWY_INLINE auto typed(Type type, Void* data, Function function) {
  constexpr bool kConst = std::is_const_v<Void>;
  if (type == Type::kFloat32) return function(static_cast<hwy::If<kConst, const float, float>*>(data));
  if (type == Type::kBFloat16) return function(static_cast<hwy::If<kConst, const BFloat16, BFloat16>*>(data));
  return function(static_cast<hwy::If<kConst, const Float16, Float16>*>(data));
}

float read_scalar(Type type, const void* data, int64_t index) {
  return typed(type, data, [&](const auto* values) HWY_ATTR { return hwy::ConvertScalarTo<float>(values[index]); });
}

void read_head(Type type, const void* data, int64_t first, float* out) {
  typed(type, data, [&](const auto* values) HWY_ATTR {
    for (int i = 0; i < kHeadSize; i += kLanes) store(load(values + first + i), out + i);
  });
}

void write_head(const float* head, Type type, void* data, int64_t first) {
  typed(type, data, [&](auto* values) HWY_ATTR {
    for (int i = 0; i < kHeadSize; i += kLanes) store(load(head + i), values + first + i);
  });
}

// ---- A token's inputs ----------------------------------------------------------------------------------------------

// What a token needs besides its record.
struct alignas(64) Token {
  float query[kHeadSize], value[kHeadSize], out[kHeadSize];
  float beta;
};

void read_query_or_key(const Operation& operation, TokenArray<const void> array, int token, int head, float scale,
                       float* out) {
  const int key_head = head / (operation.heads / operation.key_heads);
  read_head(operation.type, array.data, token * array.stride + key_head * kHeadSize, out);
  if (operation.normalize) scale /= std::sqrt(sum_of_squares(out, kHeadSize) + 1e-6F);
  for (int i = 0; i < kHeadSize; i += kLanes) store(hn::Mul(load(out + i), splat(scale)), out + i);
}

HWY_INLINE Vector softplus(Vector x) {
  return hn::IfThenElse(hn::Le(x, splat(20)), hn::Log1p(Floats(), exponential(x)), x);
}

// exp(g), for each key channel.
void read_decay(const Operation& operation, int token, int head, float* out) {
  const Decay& decay = operation.decay;
  const int count = decay.per_channel ? kHeadSize : kLanes;  // Of the channels that are worked out.
  const auto read = [&](Type type, const void* data, int64_t first, float* channels) HWY_ATTR {
    if (decay.per_channel) return read_head(type, data, first + head * kHeadSize, channels);
    std::fill_n(channels, kLanes, read_scalar(type, data, first + head));
  };
  read(operation.type, decay.input.data, token * decay.input.stride, out);

  if (decay.log_rate != nullptr) {
    alignas(64) float bias[kHeadSize] = {};
    if (decay.bias != nullptr) read(decay.bias_type, decay.bias, 0, bias);
    const Vector rate = splat(std::exp(decay.log_rate[head]));
    for (int i = 0; i < count; i += kLanes) {
      const Vector x = hn::Add(load(out + i), load(bias + i));
      store(decay.lower_bound < 0 ? hn::Mul(splat(decay.lower_bound), sigmoid(hn::Mul(rate, x)))
                                  : hn::Mul(hn::Neg(rate), softplus(x)),
            out + i);
    }
  }
  for (int i = 0; i < count; i += kLanes) store(exponential(load(out + i)), out + i);
  for (int i = count; i < kHeadSize; i += kLanes) store(load(out), out + i);
}

void read_token(const Operation& operation, int index, int head, Token& token, Record& record) {
  read_query_or_key(operation, operation.query, index, head, operation.scale, token.query);
  read_query_or_key(operation, operation.key, index, head, 1, record.key);
  read_head(operation.type, operation.value.data, index * operation.value.stride + head * kHeadSize, token.value);
  read_decay(operation, index, head, record.decay);
  const float beta = read_scalar(operation.type, operation.beta.data, index * operation.beta.stride + head);
  token.beta = operation.beta_is_logit ? hn::GetLane(sigmoid(splat(beta))) : beta;
}

// ---- The state -----------------------------------------------------------------------------------------------------

// The one place where a state changes, so that a replay gives the bits of the live step.
HWY_INLINE Vector updated(Vector cells, Vector decay, Vector key, float correction) {
  return hn::MulAdd(splat(correction), key, hn::Mul(cells, decay));
}

// One running sum for each of kLanes rows of the state.
class RowSums {
 public:
  HWY_INLINE RowSums() {
    HWY_UNROLL(16)
    for (Vector& part : parts_) part = splat(0);
  }

  HWY_INLINE void add(int row, Vector a, Vector b) { parts_[row] = hn::MulAdd(a, b, parts_[row]); }

  // Lane i is the sum of row i. Each round adds neighbouring lanes, and so packs two vectors into one.
  template <int kRows = kLanes>
  HWY_INLINE Vector total(int first = 0) const {
    if constexpr (kRows == 1) {
      return parts_[first];
    } else {
      const Vector low = total<kRows / 2>(first);
      const Vector high = total<kRows / 2>(first + kRows / 2);
      return hn::Add(hn::ConcatEven(Floats(), high, low), hn::ConcatOdd(Floats(), high, low));
    }
  }

 private:
  Vector parts_[kLanes];
};

// One token, for the kLanes rows from `first` on.
HWY_INLINE void step(int first, Token& token, Record& record, State& state) {
  RowSums recalled;
  for (int key = 0; key < kHeadSize; key += kLanes) {
    const Vector weights = hn::Mul(load(record.key + key), load(record.decay + key));
    HWY_UNROLL(16)
    for (int row = 0; row < kLanes; ++row) recalled.add(row, load(state.rows[first + row] + key), weights);
  }
  float* corrections = record.correction + first;
  store(hn::Mul(splat(token.beta), hn::Sub(load(token.value + first), recalled.total())), corrections);

  RowSums out;
  for (int key = 0; key < kHeadSize; key += kLanes) {
    const Vector decay = load(record.decay + key);
    const Vector keys = load(record.key + key);
    const Vector query = load(token.query + key);
    HWY_UNROLL(16)
    for (int row = 0; row < kLanes; ++row) {
      const Vector cells = updated(load(state.rows[first + row] + key), decay, keys, corrections[row]);
      store(cells, state.rows[first + row] + key);
      out.add(row, cells, query);
    }
  }
  store(out.total(), token.out + first);
}

// Rows do not depend on one another, so a few of them go through all tokens while they are in the first-level cache.
void recur(const Operation& operation, int head, int first_token, std::span<Record> records, State& state) {
  const int count = static_cast<int>(records.size());
  Token tokens[kRingTokens];
  for (int i = 0; i < count; ++i) read_token(operation, first_token + i, head, tokens[i], records[i]);
  for (int row = 0; row < kHeadSize; row += kLanes) {
    for (int i = 0; i < count; ++i) step(row, tokens[i], records[i], state);
  }
  for (int i = 0; i < count; ++i) {
    write_head(tokens[i].out, operation.type, operation.out.data,
               (first_token + i) * operation.out.stride + head * kHeadSize);
  }
}

// A piece of a row stays in registers through all records.
void replay(std::span<const Record> records, int row, float* values) {
  constexpr int kVectors = 8;
  for (int first = 0; first < kHeadSize; first += kVectors * kLanes) {
    Vector cells[kVectors];
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) cells[v] = load(values + first + v * kLanes);
    for (const Record& record : records) {
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        const int key = first + v * kLanes;
        cells[v] = updated(cells[v], load(record.decay + key), load(record.key + key), record.correction[row]);
      }
    }
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) store(cells[v], values + first + v * kLanes);
  }
}

void restore(const std::byte* checkpoint, Type type, std::span<const Record> records, State& state) {
  for (int row = 0; row < kHeadSize; ++row) {
    if (checkpoint == nullptr) {
      std::fill_n(state.rows[row], kHeadSize, 0.0F);
    } else {
      read_head(type, checkpoint, row * kHeadSize, state.rows[row]);
    }
    replay(records, row, state.rows[row]);
  }
}

void save(const State& state, Type type, std::byte* checkpoint) {
  for (int row = 0; row < kHeadSize; ++row) write_head(state.rows[row], type, checkpoint, row * kHeadSize);
}

}  // namespace
}  // namespace headrace::cpu::delta_rule::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu::delta_rule {

HWY_EXPORT(restore);
HWY_EXPORT(save);
HWY_EXPORT(recur);

void restore(const std::byte* checkpoint, Type type, std::span<const Record> records, State& state) {
  HWY_DYNAMIC_DISPATCH(restore)(checkpoint, type, records, state);
}

void save(const State& state, Type type, std::byte* checkpoint) { HWY_DYNAMIC_DISPATCH(save)(state, type, checkpoint); }

void recur(const Operation& operation, int head, int first_token, std::span<Record> records, State& state) {
  HWY_DYNAMIC_DISPATCH(recur)(operation, head, first_token, records, state);
}

}  // namespace headrace::cpu::delta_rule
#endif
