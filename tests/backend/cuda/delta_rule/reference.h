// The delta-rule mixer as its equations state it: token by token, in double precision.
#pragma once

#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cuda/device_test.h"
#include "blocks/blocks.h"

namespace headrace::cuda {

// Random weights, and what they compute.
struct ReferenceDeltaRule {
  static constexpr int kSize = DeltaRule::kHeadSize;
  static constexpr int kTaps = DeltaRule::kFilterTaps;
  using Vector = std::array<double, kSize>;

  struct State {
    std::vector<double> matrices;  // [heads][value][key]
    std::vector<bf16> window;
  };

  int heads;
  int channels = heads * kSize;
  std::vector<float> filters = random_vector<float>(3 * channels * kTaps, 1);
  std::vector<bf16> decay_up = random_vector<bf16>(channels * kSize, 2, 0.2F);
  std::vector<bf16> gate_up = random_vector<bf16>(channels * kSize, 3, 0.3F);
  std::vector<float> decay_bias = random_vector<float>(channels, 4, 3, -4);
  std::vector<float> decay_log_rate = random_vector<float>(heads, 5, 1, 1);
  std::vector<float> norm_weight = random_vector<float>(kSize, 6, 0.5F, 1);
  float epsilon = 1e-5F;

  int beta_column() const { return 3 * channels + 2 * kSize; }
  int projected_stride() const { return round_up(beta_column() + heads, 8); }

  State zero_state() const {
    return {std::vector<double>(channels * kSize), std::vector<bf16>((kTaps - 1) * 3 * channels, bf16(0.0F))};
  }

  // Appends the token's output to `out`.
  void advance(State& state, const bf16* projected, std::vector<double>& out) const {
    state.window.insert(state.window.end(), projected, projected + 3 * channels);
    for (int head = 0; head < heads; ++head) {
      const Vector output = advance_head(state, projected, head);
      const Vector gate = project(gate_up, head, projected + 3 * channels + kSize);
      const double scale = 1 / std::sqrt(dot(output, output) / kSize + epsilon);
      for (int i = 0; i < kSize; ++i) out.push_back(norm_weight[i] * output[i] * scale * sigmoid(gate[i]));
    }
    state.window.erase(state.window.begin(), state.window.begin() + 3 * channels);
  }

 private:
  static double widen(bf16 x) { return static_cast<float>(x); }
  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

  static double dot(std::span<const double> a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static Vector l2(Vector x) {
    const double scale = 1 / std::sqrt(dot(x, x) + 1e-6);
    for (double& value : x) value *= scale;
    return x;
  }

  static Vector project(const std::vector<bf16>& up, int head, const bf16* down) {
    Vector result{};
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) result[i] += widen(up[(head * kSize + i) * kSize + j]) * widen(down[j]);
    }
    return result;
  }

  Vector convolve(const std::vector<bf16>& inputs, int part, int head) const {
    Vector result{};
    for (int i = 0; i < kSize; ++i) {
      const int channel = part * channels + head * kSize + i;
      for (int tap = 0; tap < kTaps; ++tap) {
        result[i] += filters[channel * kTaps + tap] * widen(inputs[tap * 3 * channels + channel]);
      }
      result[i] *= sigmoid(result[i]);
    }
    return result;
  }

  Vector advance_head(State& state, const bf16* projected, int head) const {
    const Vector query = l2(convolve(state.window, 0, head));
    const Vector key = l2(convolve(state.window, 1, head));
    const Vector value = convolve(state.window, 2, head);
    const double beta = sigmoid(widen(projected[beta_column() + head]));
    Vector decay = project(decay_up, head, projected + 3 * channels);
    for (int i = 0; i < kSize; ++i) {
      decay[i] = std::exp(-std::exp(double{decay_log_rate[head]}) * softplus(decay[i] + decay_bias[head * kSize + i]));
    }
    Vector output{};
    for (int v = 0; v < kSize; ++v) {
      const std::span row(&state.matrices[(head * kSize + v) * kSize], kSize);
      for (int i = 0; i < kSize; ++i) row[i] *= decay[i];
      const double correction = beta * (value[v] - dot(row, key));
      for (int i = 0; i < kSize; ++i) row[i] += correction * key[i];
      output[v] = dot(row, query) / std::sqrt(kSize);
    }
    return output;
  }
};

}  // namespace headrace::cuda
