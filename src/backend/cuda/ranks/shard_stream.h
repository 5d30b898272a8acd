#pragma once

#include <memory>

#include "backend/cuda/pass.h"
#include "backend/cuda/ranks/rows.h"

namespace headrace::cuda {

// The residual stream of a rank that shares its work. Each block runs on a local stream, which reads the whole one and
// adds to zeros. The group sums those parts, and the sum joins the whole stream.
class ShardStream final : public ResidualStream {
 public:
  // As Pass::open.
  ShardStream(const Pass& pass, PerToken<float> source, Norm first);

  void project(const Matrix& matrix, PerToken<bf16> out) override { local().project(matrix, out); }
  void project(const Matrix& matrix, PerToken<float> out) override { local().project(matrix, out); }
  void add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) override;
  void add_mlp(const Mlp& mlp, Norm next) override;
  void add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) override;

 private:
  LocalStream& local();
  RowWork work(int width) const { return {width, pass_.batch().tokens, pass_.stream()}; }

  void add_in_stages(const ExpertWeights& experts, int* distinct_experts, Norm next);

  // Covers so many more channels of each token, whose rows follow those of the part.
  void sum_parts(int more_channels = 0) const;
  void end_block(Norm next);

  Pass pass_;
  const PassMemory& memory_;
  int hidden_;
  PerToken<float> part_;  // Zero between blocks.
  PerToken<float> source_;
  Norm norm_;
  std::unique_ptr<LocalStream> local_;  // Opened when a block first needs it.
};

}  // namespace headrace::cuda
