// The delta rule as its definition reads, in double precision, and random inputs for it.
#pragma once

#include <hwy/base.h>

#include <array>
#include <cmath>
#include <vector>

#include "delta_rule/pool.h"

namespace headrace::delta_rule::testing {

// Values of a type that is chosen at run time.
class Array {
 public:
  Array(Type type, int64_t size) : type_(type), bytes_(size * bytes_of(type)) {}
  bool operator==(const Array&) const = default;

  std::byte* data() { return bytes_.data(); }
  const std::byte* data() const { return bytes_.data(); }
  int64_t size() const { return std::ssize(bytes_) / bytes_of(type_); }

  double operator[](int64_t i) const {
    if (type_ == Type::kFloat32) return get<float>(i);
    return type_ == Type::kBFloat16 ? get<hwy::bfloat16_t>(i) : get<hwy::float16_t>(i);
  }

  void set(int64_t i, float value) {
    if (type_ == Type::kFloat32) return put<float>(i, value);
    type_ == Type::kBFloat16 ? put<hwy::bfloat16_t>(i, value) : put<hwy::float16_t>(i, value);
  }

  // Uniform in center +- spread.
  Array& randomize(uint64_t seed, float spread = 1, float center = 0) {
    for (int64_t i = 0; i < size(); ++i) set(i, center + spread * (2 * random_unit(random_bits(seed, 0), i) - 1));
    return *this;
  }

 private:
  template <typename T>
  float get(int64_t i) const {
    T value;
    hwy::CopyBytes<sizeof value>(&bytes_[i * sizeof value], &value);
    return hwy::ConvertScalarTo<float>(value);
  }

  template <typename T>
  void put(int64_t i, float value) {
    const T converted = hwy::ConvertScalarTo<T>(value);
    hwy::CopyBytes<sizeof converted>(&converted, &bytes_[i * sizeof converted]);
  }

  Type type_;
  std::vector<std::byte> bytes_;
};

struct Settings {
  int heads = 2;
  int key_heads = 2;
  Type type = Type::kFloat32;
  bool per_channel = true;
  float lower_bound = 0;
  float decay_spread = 4;  // Of the decay's inputs.
  bool prepared = false;   // The caller gives g and beta themselves, and q and k are taken as they are.
};

// Each token's inputs lie together, as they do behind a fused projection.
class Inputs {
 public:
  Inputs(const Settings& settings, int tokens)
      : settings_(settings),
        decay_size_(settings.per_channel ? kHeadSize : 1),
        key_(settings.key_heads * kHeadSize),
        value_(2 * key_),
        decay_(value_ + settings.heads * kHeadSize),
        beta_(decay_ + settings.heads * decay_size_),
        stride_(round_up(beta_ + settings.heads, kAlignment)),
        tokens_(settings.type, tokens * stride_),
        bias_(Type::kBFloat16, settings.heads * decay_size_) {
    tokens_.randomize(1, settings.prepared ? 0.15F : 1);  // Keys longer than 1 would make the state grow.
    bias_.randomize(2, 2, -3);
    for (int head = 0; head < settings.heads; ++head) log_rate_.push_back(2 * random_unit(3, head) - 1);
    for (int64_t i = 0; i < tokens_.size(); ++i) {
      const float unit = random_unit(4, i);
      if (i % stride_ >= beta_) {
        tokens_.set(i, settings.prepared ? unit : 8 * unit - 4);
      } else if (i % stride_ >= decay_) {
        tokens_.set(i, settings.decay_spread * (settings.prepared ? -unit * unit : 2 * unit - 1));
      }
    }
  }

  // Over the tokens from `first` on. It lacks the output, the pool and the batch.
  Operation operation(int first = 0) const {
    const auto column = [&](int offset) {
      return TokenArray<const void>{tokens_.data() + (first * stride_ + offset) * bytes_of(settings_.type), stride_};
    };
    return {.heads = settings_.heads,
            .key_heads = settings_.key_heads,
            .type = settings_.type,
            .query = column(0),
            .key = column(key_),
            .value = column(value_),
            .beta = column(beta_),
            .decay = {.input = column(decay_),
                      .per_channel = settings_.per_channel,
                      .log_rate = settings_.prepared ? nullptr : log_rate_.data(),
                      .bias = bias_.data(),
                      .bias_type = Type::kBFloat16,
                      .lower_bound = settings_.lower_bound},
            .beta_is_logit = !settings_.prepared,
            .normalize = !settings_.prepared,
            .scale = kScale};
  }

  // Advances `state`, [value][key], by one token, and returns the output.
  std::vector<double> step(int token, int head, std::vector<double>& state) const {
    const int64_t row = token * stride_;
    const int key_head = head * settings_.key_heads / settings_.heads;
    const Vector query = direction(row + key_head * kHeadSize);
    const Vector key = direction(row + key_ + key_head * kHeadSize);
    const double beta = settings_.prepared ? tokens_[row + beta_ + head] : sigmoid(tokens_[row + beta_ + head]);
    Vector decay;
    for (int k = 0; k < kHeadSize; ++k) decay[k] = std::exp(log_decay(row, head, k));

    std::vector<double> out(kHeadSize);
    for (int v = 0; v < kHeadSize; ++v) {
      double* cells = &state[v * kHeadSize];
      double error = tokens_[row + value_ + head * kHeadSize + v];
      for (int k = 0; k < kHeadSize; ++k) {
        cells[k] *= decay[k];
        error -= cells[k] * key[k];
      }
      for (int k = 0; k < kHeadSize; ++k) {
        cells[k] += beta * error * key[k];
        out[v] += cells[k] * query[k] * kScale;
      }
    }
    return out;
  }

 private:
  using Vector = std::array<double, kHeadSize>;
  static constexpr float kScale = 0.75F;

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  Vector direction(int64_t first) const {
    Vector x;
    double squares = 1e-6;
    for (int i = 0; i < kHeadSize; ++i) {
      x[i] = tokens_[first + i];
      squares += x[i] * x[i];
    }
    for (double& value : x) value /= settings_.prepared ? 1 : std::sqrt(squares);
    return x;
  }

  double log_decay(int64_t row, int head, int channel) const {
    const int index = head * decay_size_ + channel % decay_size_;
    if (settings_.prepared) return tokens_[row + decay_ + index];
    const double x = tokens_[row + decay_ + index] + bias_[index];
    const double rate = std::exp(double{log_rate_[head]});
    return settings_.lower_bound < 0 ? settings_.lower_bound * sigmoid(rate * x) : -rate * std::log1p(std::exp(x));
  }

  Settings settings_;
  int decay_size_;
  int key_, value_, decay_, beta_;  // Where they start in a token; the queries come first.
  int64_t stride_;
  Array tokens_, bias_;
  std::vector<float> log_rate_;
};

}  // namespace headrace::delta_rule::testing
