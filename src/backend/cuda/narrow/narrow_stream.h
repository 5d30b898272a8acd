#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/residual_stream.h"

namespace headrace::cuda {

// The residual stream for steps of up to narrow::kMaxTokens tokens. Activations stay in BF16 against every weight
// format.
class NarrowStream final : public LocalStream {
 public:
  struct Shape {
    int hidden = 0;
    int blocks = 0;  // That add to the stream, in the whole pass.
  };

  // For the stream's own state, which lasts the whole pass.
  static size_t state_bytes(const Shape& shape);

  // For one call.
  static size_t workspace_bytes(const Mlp& mlp);
  static size_t workspace_bytes(const ExpertWeights& experts);

  struct Context {
    TokenCount tokens;
    void* state = nullptr;
    void* workspace = nullptr;
    cudaStream_t stream = nullptr;
  };

  // Queues the kernel that prepares `source` for the norm `first`. It is `residual`, unless the first block reads
  // something else than what it adds to.
  NarrowStream(PerToken<float> source, PerToken<float> residual, const Shape& shape, Norm first,
               const Context& context);

  void project(const Matrix& matrix, PerToken<bf16> out) override;
  void project(const Matrix& matrix, PerToken<float> out) override;
  void add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) override;
  void add_mlp(const Mlp& mlp, Norm next) override;
  void add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) override;
  void add_routed(const ExpertWeights& experts, const RoutedInput& input, int* distinct_experts, Norm next) override;

 private:
  struct ExpertWorkspace;

  narrow::Input normalised() const { return {update_.weighted, false, update_.squares, epsilon_}; }
  narrow::Groups dense() const { return {.tokens = context_.tokens}; }

  // Runs the routed experts on `input`, and adds their weighted sum to `sum`.
  void run_routed(const ExpertWeights& experts, narrow::Input input, bool just_routed, const ExpertWorkspace& workspace,
                  const narrow::StreamUpdate& sum) const;

  // Moves on to the stream as it will be after one more addition.
  const narrow::StreamUpdate& advance(Norm next);

  Context context_;
  narrow::StreamUpdate update_;
  float epsilon_;
};

}  // namespace headrace::cuda
