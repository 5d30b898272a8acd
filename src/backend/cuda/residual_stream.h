#pragma once

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// What routed experts read of each token.
struct RoutedInput {
  PerToken<const bf16> values;
  PerToken<float> logits;  // The router's.
};

// The residual stream of one pass over the blocks, with the matrix products that read it and add to it. Every method
// only queues kernels.
//
// The stream is always read through a norm. Whoever adds to it names the norm that comes next, so that an
// implementation can begin that norm in the kernel that does the addition.
class ResidualStream {
 public:
  ResidualStream() = default;
  ResidualStream(const ResidualStream&) = delete;
  ResidualStream& operator=(const ResidualStream&) = delete;
  virtual ~ResidualStream() = default;

  // out = matrix(norm(stream)), for all of the matrix's rows, padding included.
  virtual void project(const Matrix& matrix, PerToken<bf16> out) = 0;
  virtual void project(const Matrix& matrix, PerToken<float> out) = 0;

  // stream += matrix(in)
  virtual void add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) = 0;

  // stream += mlp(norm(stream))
  virtual void add_mlp(const Mlp& mlp, Norm next) = 0;

  // stream += experts(norm(stream)). Adds to *distinct_experts how many routed experts got a token.
  virtual void add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) = 0;
};

// One that no other rank adds to.
class LocalStream : public ResidualStream {
 public:
  // stream += the weighted sum of the routed experts that are held, with which no shared one is stacked. It takes no
  // more workspace than add_experts(), and counts likewise.
  virtual void add_routed(const ExpertWeights& experts, const RoutedInput& input, int* distinct_experts, Norm next) = 0;
};

}  // namespace headrace::cuda
