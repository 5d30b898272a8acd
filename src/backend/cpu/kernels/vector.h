// Kernels over single rows of any length. `out` may be the same as an input.
#pragma once

#include <cmath>
#include <optional>
#include <span>

namespace headrace::cpu {

// The name of the instruction set that kernels run on.
const char* vector_target();

// out = weight * x / sqrt(mean(x^2) + epsilon)
void rms_norm(const float* x, std::span<const float> weight, float epsilon, float* out);

// x *= silu(gate)
void apply_silu_gate(std::span<float> x, const float* gate);

// x *= sigmoid(gate)
void apply_sigmoid_gate(std::span<float> x, const float* gate);

// x = limit * tanh(x / limit) * gate_limit * tanh(gate / gate_limit) * sigmoid(gate)
void apply_situ_gate(std::span<float> x, const float* gate, float gate_limit, float limit);

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// x *= factor
inline void rescale(std::span<float> x, float factor) {
  for (float& value : x) value *= factor;
}

float dot(std::span<const float> a, const float* b);

// out += factor * x
void add_scaled(std::span<const float> x, float factor, float* out);

// Turns channels i and i + half by the angle whose cosine is rotation[i] and whose sine is rotation[i + half].
void rotate(float* head, const float* rotation, int half);

// The largest value, or nothing if one is NaN or infinite.
std::optional<float> finite_maximum(std::span<const float> x);

// out = exp((x - shift) * factor); returns the sum.
double exponentiate(std::span<const float> x, float shift, float factor, float* out);

void softmax(std::span<float> x);

}  // namespace headrace::cpu
