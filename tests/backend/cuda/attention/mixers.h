// Each kind of attention with random weights: its kernels, and its equations in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/device_test.h"
#include "backend/step.h"

namespace headrace::cuda {

using Vector = std::vector<double>;
using Values = std::span<const double>;

struct MixerCall {
  Phase phase = Phase::kDecode;
  bool only_appends = false;
  AttentionMask mask;
  Rows rows;
  KvCache cache;
  PerToken<bf16> projected;  // The queries, what the cache is made from, and the gates.
  PerToken<bf16> out;
  StepLimits limits;
  void* workspace = nullptr;
  cudaStream_t stream = nullptr;
  const bf16* weights = nullptr;  // Replaces the mixer's matrix, if it has one.

  PerToken<const bf16> from_column(int column) const { return {projected.data + column, projected.stride}; }
};

class Mixer {
 public:
  static constexpr int kNormSize = 512;
  static constexpr float kEpsilon = 1e-2F;  // Large enough to show.

  const int heads;
  const int query_size;
  const int value_size;
  const int cached_values;
  const bool has_gate;

  virtual ~Mixer() = default;

  int query_values() const { return heads * query_size; }
  int first_gate() const { return query_values() + cached_values; }
  int projected_values() const { return first_gate() + (has_gate ? out_values() : 0); }
  int out_values() const { return heads * value_size; }

  virtual size_t workspace_bytes(const StepLimits& limits) const = 0;
  virtual void run(const MixerCall& call) const = 0;

  // What a token caches, given the part of its projection that follows the queries.
  virtual Vector cached(Vector projected, int position) const = 0;

  // One head's output for the token at `position`, which sees the cached `tokens`, before any gate.
  virtual Vector attend(int head, Vector query, int position, std::span<const Values> tokens) const = 0;

 protected:
  Mixer(int heads, int query_size, int value_size, int cached_values, bool has_gate, int rotary_pairs)
      : heads(heads),
        query_size(query_size),
        value_size(value_size),
        cached_values(cached_values),
        has_gate(has_gate),
        frequencies_(make_frequencies(rotary_pairs)) {}

  float scale() const { return 1 / std::sqrt(static_cast<float>(query_size)); }
  Norm norm(int first_weight) const { return {device_norm_.data() + first_weight, kEpsilon}; }
  int rotary_pairs() const { return static_cast<int>(frequencies_.size()); }
  const float* frequencies() const { return frequencies_.empty() ? nullptr : device_frequencies_.data(); }
  PerToken<const bf16> gates(const MixerCall& call) const {
    return has_gate ? call.from_column(first_gate()) : PerToken<const bf16>{};
  }

  void rotate(std::span<double> x, int position) const {
    const size_t half = frequencies_.size();
    for (size_t i = 0; i < half; ++i) {
      const auto turned = std::complex(x[i], x[i + half]) * std::polar(1.0, position * double{frequencies_[i]});
      x[i] = turned.real();
      x[i + half] = turned.imag();
    }
  }

  void normalize(std::span<double> x, int first_weight) const {
    const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size() + kEpsilon);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= norm_[first_weight + i] / rms;
  }

  // Each token has its key at `key_at` and `size` values at `value_at`.
  Vector softmax_sum(Values query, std::span<const Values> tokens, int key_at, int value_at, int size) const {
    Vector out(size);
    double total = 0;
    for (const Values token : tokens) {
      const double weight = std::exp(scale() * std::inner_product(query.begin(), query.end(), &token[key_at], 0.0));
      total += weight;
      for (int i = 0; i < size; ++i) out[i] += weight * token[value_at + i];
    }
    for (double& value : out) value /= total;
    return out;
  }

 private:
  static std::vector<float> make_frequencies(int count) {
    std::vector<float> result(count);
    for (int i = 0; i < count; ++i) result[i] = std::pow(1e4F, -static_cast<float>(i) / count);
    return result;
  }

  std::vector<float> frequencies_;
  DeviceArray<float> device_frequencies_{frequencies_};
  std::vector<float> norm_ = random_vector<float>(kNormSize, 1, 0.5F, 1);
  DeviceArray<float> device_norm_{norm_};
};

struct LatentFeatures {
  bool rotary = false;
  bool gate = false;
};

inline constexpr LatentFeatures kKimiLinear{};
inline constexpr LatentFeatures kKimiK2{.rotary = true};
inline constexpr LatentFeatures kKimiK3{.gate = true};

class LatentMixer : public Mixer {
 public:
  explicit LatentMixer(int heads, const LatentFeatures& features = kKimiLinear)
      : Mixer(heads, 192, kHead, 576, features.gate, features.rotary ? 32 : 0),
        expand_(random_vector<bf16>(heads * 2 * kHead * kLatent, 2, 0.08F)),
        device_expand_(expand_) {}

  size_t workspace_bytes(const StepLimits& limits) const override {
    return latent_attention_workspace_bytes(heads, limits);
  }

  void run(const MixerCall& call) const override {
    const bf16* expand = call.weights != nullptr ? call.weights : device_expand_.data();
    const LatentAttentionArgs args{.heads = heads,
                                   .scale = scale(),
                                   .latent_norm = norm(0),
                                   .expand = {.data = expand, .rows = heads * 2 * kHead, .cols = kLatent},
                                   .frequencies = frequencies(),
                                   .mask = call.mask,
                                   .cache = call.cache,
                                   .queries = call.projected,
                                   .compressed = call.from_column(query_values()),
                                   .gates = gates(call),
                                   .out = call.out,
                                   .limits = call.limits,
                                   .workspace = call.workspace};
    if (call.only_appends) return latent_attention_append(args, call.rows, call.stream);
    (call.phase == Phase::kDecode ? latent_attention_decode : latent_attention_prefill)(args, call.rows, call.stream);
  }

  Vector cached(Vector projected, int position) const override {
    normalize(std::span(projected).first(kLatent), 0);
    rotate(std::span(projected).subspan(kLatent), position);
    return projected;
  }

  // q . (K c) is (K^T q) . c, and a sum of V c is V times the sum. That spares expanding every key.
  Vector attend(int head, Vector query, int position, std::span<const Values> tokens) const override {
    rotate(std::span(query).subspan(kHead), position);
    Vector absorbed(kLatent);
    for (int i = 0; i < kHead; ++i) {
      for (int c = 0; c < kLatent; ++c) absorbed[c] += query[i] * weight(head, i, c);
    }
    absorbed.insert(absorbed.end(), query.begin() + kHead, query.end());
    const Vector latent = softmax_sum(absorbed, tokens, 0, 0, kLatent);
    Vector out(kHead);
    for (int i = 0; i < kHead; ++i) {
      for (int c = 0; c < kLatent; ++c) out[i] += weight(head, kHead + i, c) * latent[c];
    }
    return out;
  }

 private:
  static constexpr int kHead = 128;
  static constexpr int kLatent = 512;

  float weight(int head, int row, int column) const { return expand_[(head * 2 * kHead + row) * kLatent + column]; }

  std::vector<bf16> expand_;
  DeviceArray<bf16> device_expand_;
};

struct GroupedFeatures {
  bool norms = false;
  bool gate = false;
  float rotary_share = 1;  // Of the channels.
  int temperature_interval = 0;
};

inline constexpr GroupedFeatures kLlama{};
inline constexpr GroupedFeatures kQwen3{.norms = true};
inline constexpr GroupedFeatures kQwen3Next{.norms = true, .gate = true, .rotary_share = 0.25F};
inline constexpr GroupedFeatures kLlama4Global{.rotary_share = 0, .temperature_interval = 64};

class GroupedMixer : public Mixer {
 public:
  GroupedMixer(const GroupedAttentionShape& shape, const GroupedFeatures& features)
      : Mixer(shape.heads, shape.head_size, shape.head_size, 2 * shape.kv_heads * shape.head_size, features.gate,
              static_cast<int>(features.rotary_share * shape.head_size) / 2),
        shape_(shape),
        has_norms_(features.norms),
        temperature_interval_(features.temperature_interval) {}

  size_t workspace_bytes(const StepLimits& limits) const override {
    return grouped_attention_workspace_bytes(shape_, limits);
  }

  void run(const MixerCall& call) const override {
    const GroupedAttentionArgs args{.shape = shape_,
                                    .scale = scale(),
                                    .query_norm = has_norms_ ? norm(0) : Norm{},
                                    .key_norm = has_norms_ ? norm(kKeyWeights) : Norm{},
                                    .frequencies = frequencies(),
                                    .rotary_pairs = rotary_pairs(),
                                    .temperature_interval = temperature_interval_,
                                    .temperature_gain = kTemperatureGain,
                                    .mask = call.mask,
                                    .cache = call.cache,
                                    .queries = call.projected,
                                    .keys = call.from_column(query_values()),
                                    .values = call.from_column(query_values() + cached_values / 2),
                                    .gates = gates(call),
                                    .out = call.out,
                                    .limits = call.limits,
                                    .workspace = call.workspace};
    if (call.only_appends) return grouped_attention_append(args, call.rows, call.stream);
    (call.phase == Phase::kDecode ? grouped_attention_decode : grouped_attention_prefill)(args, call.rows, call.stream);
  }

  Vector cached(Vector projected, int position) const override {
    for (int head = 0; head < shape_.kv_heads; ++head) {
      prepare(std::span(projected).subspan(head * query_size, query_size), position, kKeyWeights);
    }
    return projected;
  }

  Vector attend(int head, Vector query, int position, std::span<const Values> tokens) const override {
    prepare(query, position, 0);
    if (temperature_interval_ > 0) {
      const double intervals = std::floor((position + 1.0) / temperature_interval_);
      for (double& value : query) value *= 1 + kTemperatureGain * std::log1p(intervals);
    }
    const int key_at = head / (heads / shape_.kv_heads) * query_size;
    return softmax_sum(query, tokens, key_at, key_at + cached_values / 2, value_size);
  }

 private:
  static constexpr int kKeyWeights = kNormSize / 2;
  static constexpr float kTemperatureGain = 0.1F;

  void prepare(std::span<double> head, int position, int first_weight) const {
    if (has_norms_) normalize(head, first_weight);
    rotate(head, position);
  }

  GroupedAttentionShape shape_;
  bool has_norms_;
  int temperature_interval_;
};

}  // namespace headrace::cuda
