// What wide.h computes for one token, on the host apart from the plain products and roundings.h.
#pragma once

#include <vector>

#include "backend/cuda/wide/roundings.h"

namespace headrace::cuda::wide::reference {

// A rounding to BF16 errs by about 2^-9, and FP8 tensor cores keep 14 bits of a partial sum.
inline constexpr double kProductTolerance = 3e-3;
inline constexpr double kMlpTolerance = 4e-3;

Vector normalize(const Norm& norm, Vector input);

// Whether a product's input is first rounded as the matrix's format asks.
enum class Inputs : uint8_t { kRounded, kExact };

Vector product(const Matrix& matrix, const Vector& input, int group = 0, Inputs inputs = Inputs::kRounded);

Vector mlp(const Mlp& mlp, const Vector& input, int group = 0, float input_factor = 1,
           Inputs inputs = Inputs::kRounded);

struct Routing {
  std::vector<int> experts;  // The routed ones, held or not.
  Vector weights;
  float shared_weight = 1;
  float margin = 0;  // By which the last pick, and the last group, beat the best of the rest.
};

Routing route(const ExpertWeights& experts, const Vector& input, Inputs inputs = Inputs::kRounded);

// The group of `mlps` that holds a routed expert, or ExpertWeights::kAbsent.
int group_of(const ExpertWeights& experts, int expert);

Vector experts(const ExpertWeights& experts, const Vector& input, Inputs inputs = Inputs::kRounded);

}  // namespace headrace::cuda::wide::reference
