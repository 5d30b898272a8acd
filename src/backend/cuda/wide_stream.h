#pragma once

#include "backend/cuda/residual_stream.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda {

// The residual stream for steps of many tokens. Each norm runs with the quantisation of the product that reads it.
class WideStream final : public LocalStream {
 public:
  WideStream(const wide::Stream& stream, const wide::Context& context) : stream_(stream), context_(context) {}

  void project(const Matrix& matrix, PerToken<bf16> out) override { wide::project(matrix, take(), out, context_); }
  void project(const Matrix& matrix, PerToken<float> out) override { wide::project(matrix, take(), out, context_); }

  void add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) override {
    wide::add_projection(matrix, in, take(), context_);
    stream_.norm = next;
  }

  void add_mlp(const Mlp& mlp, Norm next) override {
    wide::add_mlp(mlp, take(), context_);
    stream_.norm = next;
  }

  void add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) override {
    stream_ = wide::add_experts(experts, stream_, next, distinct_experts, context_);
  }

  void add_routed(const ExpertWeights& experts, const RoutedInput& input, int* distinct_experts, Norm next) override {
    wide::add_routed(experts, input.values, input.logits, take(), distinct_experts, context_);
    stream_.norm = next;
  }

 private:
  // What the workspace holds serves one call only.
  wide::Stream take() {
    const wide::Stream taken = stream_;
    stream_.normalized.reset();
    return taken;
  }

  wide::Stream stream_;
  wide::Context context_;
};

}  // namespace headrace::cuda
