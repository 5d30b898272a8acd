#include "backend/cuda/ranks/shard_stream.h"

#include "backend/cuda/ranks/exchange.h"
#include "backend/cuda/ranks/routed_stage.h"

namespace headrace::cuda {

ShardStream::ShardStream(const Pass& pass, PerToken<float> source, Norm first)
    : pass_(pass),
      memory_(pass.memory()),
      hidden_(memory_.shape.hidden),
      part_{memory_.shard.parts, hidden_},
      source_(source),
      norm_(first) {
  clear_rows(part_, work(hidden_));
}

LocalStream& ShardStream::local() {
  if (!local_) local_ = pass_.open_local(source_, part_, norm_, memory_.shape, memory_.narrow_state);
  return *local_;
}

void ShardStream::add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) {
  local().add_projection(matrix, in, next);
  sum_parts();
  end_block(next);
}

void ShardStream::add_mlp(const Mlp& mlp, Norm next) {
  local().add_mlp(mlp, next);
  sum_parts();
  end_block(next);
}

void ShardStream::add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) {
  if (runs_in_stages(experts, pass_.batch().peer_tokens > 0)) {
    add_in_stages(experts, distinct_experts, next);
  } else {
    local().add_experts(experts, distinct_experts, next);
    sum_parts();
  }
  end_block(next);
}

void ShardStream::add_in_stages(const ExpertWeights& experts, int* distinct_experts, Norm next) {
  const std::optional<ExpertLatent>& latent = experts.latent;
  const int width = routed_width(experts);
  const RoutedStage routed(pass_, experts, latent ? latent->norm : norm_, distinct_experts);
  const ExpertRecords records = routed.own_records();
  const PerToken<float> sums{part_[pass_.batch().tokens.padded], width};

  local().project(experts.router, records.logits);
  if (latent) {
    local().project(latent->down, records.inputs);
  } else {
    pass_.gather({{source_, {}, hidden_, norm_, records.inputs}});
  }
  routed.run(sums);
  if (experts.separate_shared) local().add_mlp(*experts.separate_shared, next);
  if (experts.has_shared_gate) gate_rows(part_, records.logits.from(experts.shared_gate_row()), work(hidden_));

  if (!latent) {
    drain_rows(sums, part_, work(hidden_));
    return sum_parts();
  }
  // The norm needs the finished sum. What follows it is the same on all members, so one collective serves the block.
  sum_parts(width);
  pass_.gather({{sums, {}, width, latent->norm, records.inputs}});
  local().add_projection(latent->up, records.inputs, next);
}

void ShardStream::sum_parts(int more_channels) const {
  const size_t tokens = pass_.batch().tokens.padded;
  memory_.exchange->sum({part_.data, tokens * (hidden_ + more_channels)}, pass_.stream());
}

void ShardStream::end_block(Norm next) {
  drain_rows(part_, memory_.residual, work(hidden_));
  source_ = memory_.residual;
  norm_ = next;
  local_.reset();
}

}  // namespace headrace::cuda
