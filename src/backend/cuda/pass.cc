#include "backend/cuda/pass.h"

#include <algorithm>

#include "backend/cuda/ranks/exchange.h"
#include "backend/cuda/ranks/shard_stream.h"
#include "backend/cuda/wide_stream.h"
#include "core/error.h"
#include "core/overloaded.h"

namespace headrace::cuda {
namespace {

// Rows [first, end) of a single matrix. Both are multiples of kScaleBlock.
Matrix rows_of(Matrix matrix, int first, int end) {
  const auto skip = [](const void* data, int64_t bytes) -> const void* {
    return data == nullptr ? nullptr : static_cast<const std::byte*>(data) + bytes;
  };
  const int64_t skipped_scales = scale_bytes(matrix.format, first, matrix.cols);
  matrix.data = skip(matrix.data, code_bytes(matrix.format, int64_t{first} * matrix.cols));
  matrix.scales = static_cast<const float*>(skip(matrix.scales, skipped_scales));
  matrix.group_scales = skip(matrix.group_scales, skipped_scales);
  matrix.rows = end - first;
  return matrix;
}

}  // namespace

template <typename T>
void Pass::multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<T> out) const {
  if (is_narrow()) return narrow::multiply({matrix, {in}, {.tokens = batch_.tokens}}, out, stream_);
  wide::multiply(matrix, in, out, {batch_.tokens, memory_.workspace, stream_});
}

template void Pass::multiply(const Matrix&, PerToken<const bf16>, PerToken<bf16>) const;
template void Pass::multiply(const Matrix&, PerToken<const bf16>, PerToken<float>) const;

// project(out) multiplies this rank's rows of the head.
void Pass::run_head(const Matrix& head, const auto& project, PerToken<float> logits) const {
  Exchange& exchange = *memory_.exchange;
  const int members = exchange.sharing().members;
  if (members == 1) return project(logits);
  const int tokens = batch_.tokens.padded;
  const PerToken<float> parts{memory_.shard.logit_parts, head.rows};
  project(PerToken<float>{parts[exchange.place().member() * tokens], parts.stride});
  exchange.gather(Scope::kGroup, std::as_writable_bytes(std::span(parts.data, parts[members * tokens])), stream_);
  join_rows(parts, members, logits, {head.rows, batch_.tokens, stream_});
}

void Pass::make_logits(const Matrix& head, PerToken<const bf16> in, PerToken<float> logits) const {
  run_head(head, [&](PerToken<float> out) { multiply(head, in, out); }, logits);
}

void Pass::make_logits(const Matrix& head, ResidualStream& residual, PerToken<float> logits) const {
  run_head(head, [&](PerToken<float> out) { residual.project(head, out); }, logits);
}

std::unique_ptr<ResidualStream> Pass::open(PerToken<float> source, Norm first) const {
  if (memory_.exchange->sharing().exists()) return std::make_unique<ShardStream>(*this, source, first);
  return open_local(source, memory_.residual, first, memory_.shape, memory_.narrow_state);
}

std::unique_ptr<LocalStream> Pass::open_local(PerToken<float> source, PerToken<float> residual, Norm first,
                                              NarrowStream::Shape shape, void* state) const {
  if (is_narrow()) {
    return std::make_unique<NarrowStream>(source, residual, shape, first,
                                          NarrowStream::Context{batch_.tokens, state, memory_.workspace, stream_});
  }
  wide::Stream values{residual, shape.hidden, first};
  if (source.data != residual.data) values.source = source;
  return std::make_unique<WideStream>(values, wide::Context{batch_.tokens, memory_.workspace, stream_});
}

void Pass::run_phases(const auto& args, const auto& decode, const auto& prefill) const {
  if (batch_.decoding.count > 0) decode(args, batch_.decoding, stream_);
  if (batch_.prefill.count > 0) prefill(args, batch_.prefill, stream_);
}

// project(matrix, out) multiplies the block's input.
void Pass::run_mixer(const Mixer& mixer, const auto& project, ResidualStream& residual, Norm next) const {
  for (const Projection& input : mixer.inputs) project(input.matrix, memory_.projected.from(input.first_channel));
  if (const auto& pair = mixer.low_rank_input) {
    // What lies between the two matrices is read through a norm, as a residual stream is.
    const PerToken<float> middle = memory_.low_rank;
    project(pair->down, middle);
    open_local(middle, middle, pair->norm, {pair->up.matrix.cols, 0}, memory_.low_rank_state)
        ->project(pair->up.matrix, memory_.projected.from(pair->up.first_channel));
  }
  std::visit(Overloaded{[&](const DeltaRuleArgs& args) { run_phases(args, delta_rule_decode, delta_rule_prefill); },
                        [&](const LatentAttentionArgs& args) {
                          run_phases(args, latent_attention_decode, latent_attention_prefill);
                        },
                        [&](const GroupedAttentionArgs& args) {
                          run_phases(args, grouped_attention_decode, grouped_attention_prefill);
                        }},
             mixer.args);
  residual.add_projection(mixer.output, memory_.mixed, next);
}

void Pass::run(const Layer& layer, ResidualStream& residual, Norm next) const {
  const auto project = [&](const Matrix& matrix, auto out) { residual.project(matrix, out); };
  std::visit(
      Overloaded{[&](const Mixer& mixer) { run_mixer(mixer, project, residual, next); },
                 [&](const Mlp& mlp) { residual.add_mlp(mlp, next); },
                 [&](const ExpertWeights& experts) { residual.add_experts(experts, memory_.distinct_experts, next); }},
      layer.body);
}

void Pass::run(const Mixer& mixer, PerToken<const bf16> input, ResidualStream& residual, Norm next) const {
  run_mixer(mixer, [&](const Matrix& matrix, auto out) { multiply(matrix, input, out); }, residual, next);
}

void Pass::cache(const Mixer& mixer, PerToken<const bf16> input) const {
  for (const Projection& projection : mixer.inputs) {
    const int start = projection.first_channel;
    const int first = std::max(mixer.first_cached, start);
    const int end = std::min(mixer.end_cached, projection.end_channel());
    if (first >= end) continue;
    multiply(rows_of(projection.matrix, first - start, end - start), input, memory_.projected.from(first));
  }
  std::visit(Overloaded{[](const DeltaRuleArgs&) { broken_invariant("only attention caches tokens"); },
                        [&](const LatentAttentionArgs& args) {
                          run_phases(args, latent_attention_append, latent_attention_append);
                        },
                        [&](const GroupedAttentionArgs& args) {
                          run_phases(args, grouped_attention_append, grouped_attention_append);
                        }},
             mixer.args);
}

}  // namespace headrace::cuda
