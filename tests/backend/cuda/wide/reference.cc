#include "backend/cuda/wide/reference.h"

#include <cuda_fp8.h>

#include <algorithm>
#include <numeric>

#include "backend/cuda/wide/random_weights.h"

namespace headrace::cuda::wide::reference {
namespace {

Vector download(const float* values, size_t count) {
  Vector copy(count);
  check(cudaMemcpy(copy.data(), values, count * sizeof(float), cudaMemcpyDeviceToHost));
  return copy;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void round_block_to_fp8(std::span<float> block) {
  float largest = 0;
  for (const float value : block) largest = std::max(largest, std::abs(value));
  const float scale = fp8_scale(largest);
  for (float& value : block) value = static_cast<float>(__nv_fp8_e4m3(value * (1 / scale))) * scale;
}

Vector round_to(WeightFormat format, Vector values) {
  if (format == WeightFormat::kBFloat16) {
    for (float& value : values) value = bf16(value);
    return values;
  }
  for (size_t first = 0; first < values.size(); first += kScaleBlock) {
    round_block_to_fp8({&values[first], std::min<size_t>(kScaleBlock, values.size() - first)});
  }
  return values;
}

}  // namespace

Vector normalize(const Norm& norm, Vector input) {
  const Vector weight = download(norm.weight, input.size());
  const double squares = std::inner_product(input.begin(), input.end(), input.begin(), 0.0);
  const auto factor = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(input.size()) + norm.epsilon));
  for (size_t i = 0; i < input.size(); ++i) input[i] *= factor * weight[i];
  return input;
}

Vector product(const Matrix& matrix, const Vector& input, int group) {
  return plain_product(matrix, group, round_to(matrix.format, input));
}

Vector mlp(const Mlp& mlp, const Vector& input, int group) {
  const Vector both = product(mlp.gate_up, input, group);
  Vector gated(mlp.down.cols);
  for (size_t i = 0; i < gated.size(); ++i) gated[i] = both[i] * sigmoid(both[i]) * both[both.size() / 2 + i];
  return product(mlp.down, gated, group);
}

Routing route(const ExpertWeights& experts, const Vector& input) {
  const Vector logits = product(experts.router, input);
  const Vector bias = download(experts.selection_bias, experts.routed);
  const auto rank = [&](int expert) { return sigmoid(logits[expert]) + bias[expert]; };
  std::vector<int> order(experts.routed);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) { return rank(a) > rank(b); });

  Routing routing{.experts = {order.begin(), order.begin() + experts.active},
                  .margin = rank(order[experts.active - 1]) - rank(order[experts.active])};
  float exponentials = 0;
  for (const int expert : order) exponentials += std::exp(logits[expert]);
  const auto score = [&](int expert) {
    return experts.softmax ? std::exp(logits[expert]) / exponentials : sigmoid(logits[expert]);
  };
  float total = 0;
  for (const int expert : routing.experts) total += score(expert);
  for (const int expert : routing.experts) {
    routing.weights.push_back(experts.scale * score(expert) / (experts.renormalize ? total : 1));
  }
  if (experts.has_shared_gate) routing.shared_weight = sigmoid(logits[experts.shared_gate_row()]);
  return routing;
}

Vector experts(const ExpertWeights& experts, const Vector& input) {
  const Routing routing = route(experts, input);
  Vector sum = experts.has_shared() ? mlp(experts.mlps, input, experts.routed) : Vector(experts.mlps.down.rows);
  for (float& value : sum) value *= routing.shared_weight;
  for (int pick = 0; pick < experts.active; ++pick) {
    const Vector output = mlp(experts.mlps, input, routing.experts[pick]);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += routing.weights[pick] * output[i];
  }
  return sum;
}

}  // namespace headrace::cuda::wide::reference
