#include "backend/cuda/wide/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "backend/cuda/wide/random_weights.h"

namespace headrace::cuda::wide::reference {
namespace {

Vector download(const float* values, size_t count) {
  Vector copy(count);
  check(cudaMemcpy(copy.data(), values, count * sizeof(float), cudaMemcpyDeviceToHost));
  return copy;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Vector round_to(WeightFormat format, Vector values) {
  if (is_fp8(format)) return Quantized::of(values).values();
  for (float& value : values) value = bf16(value);
  return values;
}

Vector checked(std::string_view name, Vector from_kernel, const Vector& expected, double tolerance) {
  const double error = relative_error(from_kernel, expected);
  if (!(error < tolerance)) throw std::runtime_error(fmt::format("The kernel's {} err by {}", name, error));
  return from_kernel;
}

Vector rounded_gated(const Mlp& mlp, const Vector& input, int group, float input_factor, const Vector& exact) {
  if (!is_fp8(mlp.down.format)) return round_to(mlp.down.format, exact);
  const Quantized gated = gated_by_kernel(mlp, Quantized::of(input), group, input_factor);
  checked("gated scales", gated.scales, Quantized::of(exact).scales, kProductTolerance);
  checked("gated values", gated.nearest_to(exact), exact, kProductTolerance);
  return gated.values();
}

Vector enter_latent(const Matrix& down, const Vector& input, Inputs inputs) {
  Vector exact = product(down, input, 0, inputs);
  if (inputs == Inputs::kExact) return exact;
  return checked("latent values", multiplied_by_kernel(down, input), exact, kProductTolerance);
}

float activate(GateActivation activation, float gate, float up) {
  if (!activation.is_situ()) return gate * sigmoid(gate) * up;
  const auto [beta, linear_beta] = activation;
  return beta * std::tanh(gate / beta) * sigmoid(gate) * linear_beta * std::tanh(up / linear_beta);
}

// From the largest to the smallest.
std::vector<int> order_of(const Vector& merits) {
  std::vector<int> order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) { return std::pair{merits[a], b} > std::pair{merits[b], a}; });
  return order;
}

// Returns the margin of the choice.
float keep_best_groups(const ExpertWeights& experts, Vector& merits) {
  if (experts.active_groups == experts.groups) return INFINITY;
  const ptrdiff_t size = experts.routed / experts.groups;
  Vector worth;
  for (auto first = merits.begin(); first != merits.end(); first += size) {
    const std::vector<int> best = order_of({first, first + size});
    worth.push_back(first[best[0]] + first[best[1]]);
  }
  const std::vector<int> order = order_of(worth);
  for (int i = experts.active_groups; i < experts.groups; ++i)
    std::fill_n(merits.begin() + order[i] * size, size, -INFINITY);
  return worth[order[experts.active_groups - 1]] - worth[order[experts.active_groups]];
}

void add_scaled(Vector& sum, float weight, const Vector& term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * term[i];
}

}  // namespace

Vector normalize(const Norm& norm, Vector input) {
  constexpr double kTolerance = 1e-6;
  Vector from_kernel = normalized_by_kernel(norm, input);
  const Vector weight = download(norm.weight, input.size());
  const double squares = std::inner_product(input.begin(), input.end(), input.begin(), 0.0);
  const auto factor = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(input.size()) + norm.epsilon));
  for (size_t i = 0; i < input.size(); ++i) input[i] *= factor * weight[i];
  return checked("normalised values", std::move(from_kernel), input, kTolerance);
}

Vector product(const Matrix& matrix, const Vector& input, int group, Inputs inputs) {
  return plain_product(matrix, group, inputs == Inputs::kExact ? input : round_to(matrix.format, input));
}

Vector mlp(const Mlp& mlp, const Vector& input, int group, float input_factor, Inputs inputs) {
  const Vector both = product(mlp.gate_up, input, group, inputs);
  Vector gated(mlp.down.cols);
  for (size_t i = 0; i < gated.size(); ++i) {
    gated[i] = activate(mlp.activation, input_factor * both[i], input_factor * both[both.size() / 2 + i]);
  }
  if (inputs == Inputs::kRounded) gated = rounded_gated(mlp, input, group, input_factor, gated);
  return plain_product(mlp.down, group, gated);
}

Routing route(const ExpertWeights& experts, const Vector& input, Inputs inputs) {
  const Vector logits = product(experts.router, input, 0, inputs);
  const Vector bias = download(experts.selection_bias, experts.routed);
  Vector merits(experts.routed);
  for (int i = 0; i < experts.routed; ++i) merits[i] = experts.ranks_logits ? logits[i] : sigmoid(logits[i]) + bias[i];
  const float group_margin = keep_best_groups(experts, merits);
  const std::vector<int> order = order_of(merits);

  Routing routing{.experts = {order.begin(), order.begin() + experts.active},
                  .margin = std::min(group_margin, merits[order[experts.active - 1]] - merits[order[experts.active]])};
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

int group_of(const ExpertWeights& experts, int expert) {
  int group = expert;
  if (experts.map != nullptr) check(cudaMemcpy(&group, experts.map + expert, sizeof(int), cudaMemcpyDeviceToHost));
  return group;
}

Vector experts(const ExpertWeights& experts, const Vector& input, Inputs inputs) {
  const Routing routing = route(experts, input, inputs);
  Vector routed_input = experts.latent ? enter_latent(experts.latent->down, input, inputs) : input;
  routed_input.resize(experts.mlps.gate_up.cols);

  Vector sum(experts.mlps.down.rows);
  for (int pick = 0; pick < experts.active; ++pick) {
    const int group = group_of(experts, routing.experts[pick]);
    if (group == ExpertWeights::kAbsent) continue;
    const float weight = routing.weights[pick];
    add_scaled(sum, experts.scales_input ? 1 : weight,
               mlp(experts.mlps, routed_input, group, experts.scales_input ? weight : 1, inputs));
  }
  if (experts.latent) {
    sum.resize(routed_input.size());
    sum = product(experts.latent->up, normalize(experts.latent->norm, sum), 0, inputs);
  }
  if (experts.has_shared()) add_scaled(sum, routing.shared_weight, mlp(experts.mlps, input, experts.held(), 1, inputs));
  if (experts.separate_shared)
    add_scaled(sum, routing.shared_weight, mlp(*experts.separate_shared, input, 0, 1, inputs));
  return sum;
}

}  // namespace headrace::cuda::wide::reference
