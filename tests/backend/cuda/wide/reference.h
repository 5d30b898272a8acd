// What wide.h computes for one token, on the host apart from the plain products.
#pragma once

#include <vector>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::wide::reference {

using Vector = std::vector<float>;

Vector normalize(const Norm& norm, Vector input);

// Rounds the input as the matrix's format asks.
Vector product(const Matrix& matrix, const Vector& input, int group = 0);

Vector mlp(const Mlp& mlp, const Vector& input, int group = 0);

struct Routing {
  std::vector<int> experts;  // The routed ones.
  Vector weights;
  float shared_weight = 1;
  float margin = 0;  // By which the last pick beat the best of the rest.
};

Routing route(const ExpertWeights& experts, const Vector& input);

Vector experts(const ExpertWeights& experts, const Vector& input);

}  // namespace headrace::cuda::wide::reference
