// Matrix products for steps of many tokens, on Hopper's warpgroup tensor cores. Against an FP8 matrix the activations
// are quantised too, with a scale for each token and 128 channels; against the other formats they are BF16. Everything
// here can be captured in a graph.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda::wide {

struct Context {
  TokenCount tokens;          // Without `live`, all are live.
  void* workspace = nullptr;  // Undefined on entry, and large enough for tokens.padded or any greater count.
  cudaStream_t stream = nullptr;
};

// The residual stream, and the norm through which a block reads it.
struct Stream {
  PerToken<float> residual;
  int hidden = 0;  // A multiple of 64.
  Norm norm;
  // Set by add_experts(), which leaves norm(residual) in the workspace for matrices of this format. It spares project()
  // a pass over the stream, and holds only until anything else uses the workspace.
  std::optional<WeightFormat> normalized;
  PerToken<float> source;  // If set, norm(source) takes the place of norm(residual) below.
};

// Rows that were sent to each group of an Mlp: row g * capacity + i is group g's i-th. The rest are undefined.
struct ExpertBatches {
  PerToken<const bf16> rows;
  const int* counts = nullptr;  // For each group, at most `capacity`. An earlier kernel may write them.
  int capacity = 0;
};

// For any call below with this matrix or these weights, and up to `tokens` tokens.
size_t workspace_bytes(const Matrix& matrix, int tokens);
size_t workspace_bytes(const Mlp& mlp, int tokens);
size_t workspace_bytes(const ExpertWeights& experts, int tokens);
size_t workspace_bytes(const Mlp& mlps, const ExpertBatches& batches);

// out = matrix(norm(residual)), for all of the matrix's rows, padding included.
void project(const Matrix& matrix, const Stream& in, PerToken<bf16> out, const Context& context);
void project(const Matrix& matrix, const Stream& in, PerToken<float> out, const Context& context);

// out = matrix(in). A BF16 matrix needs no workspace.
void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<bf16> out, const Context& context);
void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<float> out, const Context& context);

// residual += matrix(in)
void add_projection(const Matrix& matrix, PerToken<const bf16> in, const Stream& out, const Context& context);

// residual += mlp(norm(residual))
void add_mlp(const Mlp& mlp, const Stream& stream, const Context& context);

// residual += experts(norm(residual)), summed in a fixed order. Adds to *distinct_experts how many routed experts got a
// token. Returns the stream as the next block reads it, through `next`.
Stream add_experts(const ExpertWeights& experts, const Stream& stream, Norm next, int* distinct_experts,
                   const Context& context);

// residual += the routed experts' part of that, for the given inputs and router logits, and at the experts' own width.
void add_routed(const ExpertWeights& experts, PerToken<const bf16> in, PerToken<float> logits, const Stream& out,
                int* distinct_experts, const Context& context);

// The experts of add_experts() alone, without routing or weights: out[row] = mlps_g(in.rows[row]) for the rows that
// group g has. Other rows are left alone, and context.tokens is ignored.
void run_expert_batches(const Mlp& mlps, const ExpertBatches& in, PerToken<bf16> out, const Context& context);

}  // namespace headrace::cuda::wide
