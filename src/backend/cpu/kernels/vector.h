// Kernels over single rows of any length. `out` may be the same as an input.
#pragma once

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

// out += factor * x
void add_scaled(std::span<const float> x, float factor, float* out);

// Turns channels i and i + half by the angle whose cosine is rotation[i] and whose sine is rotation[i + half].
void rotate(float* head, const float* rotation, int half);

// The largest value, or nothing if one is NaN or infinite.
std::optional<float> finite_maximum(std::span<const float> x);

// out = exp((x - shift) * factor); returns the sum.
double exponentiate(std::span<const float> x, float shift, float factor, float* out);

}  // namespace headrace::cpu
