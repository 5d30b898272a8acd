#pragma once

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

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

}  // namespace headrace::cuda
