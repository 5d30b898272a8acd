// The delta rule as its equations state it: token by token, in double precision.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cuda/device_test.h"
#include "delta_rule/page.h"

namespace headrace::cuda::reference {

using headrace::delta_rule::kFilterTaps;
using headrace::delta_rule::kHeadSize;
using headrace::delta_rule::kStateValues;

using Vector = std::array<double, kHeadSize>;
using Matrix = std::span<double>;  // One head's state, [value][key].

inline double widen(bf16 x) { return static_cast<float>(x); }
inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

inline double dot(std::span<const double> a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Vector l2(Vector x) {
  const double scale = 1 / std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value *= scale;
  return x;
}

inline double log_decay(double input, double log_rate, double lower_bound) {
  return lower_bound < 0 ? lower_bound * sigmoid(std::exp(log_rate) * input) : -std::exp(log_rate) * softplus(input);
}

struct Token {
  Vector query, key, value, log_decay;
  double beta;
};

inline Vector step(Matrix state, Token token) {
  for (double& g : token.log_decay) g = std::exp(g);
  Vector output{};
  for (int v = 0; v < kHeadSize; ++v) {
    const std::span row = state.subspan(v * kHeadSize, kHeadSize);
    for (int i = 0; i < kHeadSize; ++i) row[i] *= token.log_decay[i];
    const double correction = token.beta * (token.value[v] - dot(row, token.key));
    for (int i = 0; i < kHeadSize; ++i) row[i] += correction * token.key[i];
    output[v] = dot(row, token.query);
  }
  return output;
}

// Brings a checkpoint up to `position`. Returns false if the ring cannot.
inline bool replay(Matrix state, const headrace::delta_rule::Ring& ring, int position) {
  const int64_t count = int64_t{position} - ring.position;
  if (count < 0 || count > std::ssize(ring.records)) return false;
  for (const auto& record : std::span(ring.records).first(count)) {
    for (int i = 0; i < kStateValues; ++i) {
      state[i] =
          state[i] * record.decay[i % kHeadSize] + double{record.correction[i / kHeadSize]} * record.key[i % kHeadSize];
    }
  }
  return true;
}

// A ring with `pending` random records before `position`. The others are NaN.
inline headrace::delta_rule::Ring random_ring(int position, int pending, uint64_t seed) {
  headrace::delta_rule::Ring ring{.position = position - pending};
  for (int i = 0; i < std::ssize(ring.records); ++i) {
    const float spread = i < pending ? 0.2F : NAN;
    const uint64_t first = seed * 100 + 3 * i;
    std::ranges::copy(random_vector<float>(kHeadSize, first, spread, 0.8F), ring.records[i].decay);
    std::ranges::copy(random_vector<float>(kHeadSize, first + 1, spread), ring.records[i].key);
    std::ranges::copy(random_vector<float>(kHeadSize, first + 2, spread), ring.records[i].correction);
  }
  return ring;
}

struct MixerShape {
  int heads;
  int key_heads = heads;
  bool low_rank = true;  // Kimi's decay and sigmoid gate. Otherwise Qwen's: one decay a head, and a full SiLU gate.
  float lower_bound = 0;
};

// The engine's mixer with random weights.
struct Mixer : MixerShape {
  struct State {
    std::vector<double> matrices;  // [heads][value][key]
    std::vector<bf16> window;      // The last inputs, oldest first.
  };

  explicit Mixer(const MixerShape& shape) : MixerShape(shape) {}

  headrace::delta_rule::PageLayout page{heads, key_heads};
  int channels = heads * kHeadSize;
  int convolved = page.window_channels();
  std::vector<float> filters = random_vector<float>(convolved * kFilterTaps, 1);
  std::vector<bf16> decay_up = random_vector<bf16>(channels * kHeadSize, 2, 0.2F);
  std::vector<bf16> gate_up = random_vector<bf16>(channels * kHeadSize, 3, 0.3F);
  std::vector<float> decay_bias = random_vector<float>(low_rank ? channels : heads, 4, 3, lower_bound < 0 ? 0 : -4);
  std::vector<float> decay_log_rate = random_vector<float>(heads, 5, 1, 1);
  std::vector<float> norm_weight = random_vector<float>(kHeadSize, 6, 0.5F, 1);
  float epsilon = 1e-5F;

  int gate_column() const { return convolved; }
  int decay_column() const { return gate_column() + (low_rank ? kHeadSize : channels); }
  int beta_column() const { return decay_column() + kHeadSize; }
  int projected_stride() const { return round_up(beta_column() + heads, 8); }

  State zero_state() const {
    return {std::vector<double>(heads * kStateValues), std::vector<bf16>((kFilterTaps - 1) * convolved, bf16(0.0F))};
  }

  // Appends the token's output to `out`.
  void advance(State& state, const bf16* projected, std::vector<double>& out) const {
    state.window.insert(state.window.end(), projected, projected + convolved);
    for (int head = 0; head < heads; ++head) {
      const Matrix matrix(&state.matrices[head * kStateValues], kStateValues);
      const Vector output = step(matrix, token(state.window, projected, head));
      const double scale = 1 / std::sqrt(dot(output, output) / kHeadSize + epsilon);
      for (int i = 0; i < kHeadSize; ++i) {
        out.push_back(norm_weight[i] * output[i] * scale * gate(projected + gate_column(), head * kHeadSize + i));
      }
    }
    state.window.erase(state.window.begin(), state.window.begin() + convolved);
  }

 private:
  static double project(const std::vector<bf16>& up, int channel, const bf16* down) {
    double sum = 0;
    for (int i = 0; i < kHeadSize; ++i) sum += widen(up[channel * kHeadSize + i]) * widen(down[i]);
    return sum;
  }

  double gate(const bf16* input, int channel) const {
    return low_rank ? sigmoid(project(gate_up, channel, input))
                    : widen(input[channel]) * sigmoid(widen(input[channel]));
  }

  Vector convolve(const std::vector<bf16>& inputs, int first_head) const {
    Vector result{};
    for (int i = 0; i < kHeadSize; ++i) {
      const int channel = first_head * kHeadSize + i;
      for (int tap = 0; tap < kFilterTaps; ++tap) {
        result[i] += filters[channel * kFilterTaps + tap] * widen(inputs[tap * convolved + channel]);
      }
      result[i] *= sigmoid(result[i]);
    }
    return result;
  }

  Token token(const std::vector<bf16>& inputs, const bf16* projected, int head) const {
    const int key_head = head / (heads / key_heads);
    Token token{.query = l2(convolve(inputs, key_head)),
                .key = l2(convolve(inputs, key_heads + key_head)),
                .value = convolve(inputs, 2 * key_heads + head),
                .beta = sigmoid(widen(projected[beta_column() + head]))};
    for (int i = 0; i < kHeadSize; ++i) {
      const int channel = head * kHeadSize + i;
      const double input = low_rank ? project(decay_up, channel, projected + decay_column()) + decay_bias[channel]
                                    : widen(projected[decay_column() + head]) + decay_bias[head];
      token.log_decay[i] = log_decay(input, decay_log_rate[head], lower_bound);
      token.query[i] /= std::sqrt(kHeadSize);
    }
    return token;
  }
};

}  // namespace headrace::cuda::reference
