#include "backend/cuda/narrow/narrow_stream.h"

#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda {
namespace {

using narrow::kMaxTokens;

narrow::StreamUpdate carve_state(Carver& carver, const NarrowStream::Shape& shape) {
  return {.hidden = shape.hidden,
          .weighted = carver.take_rows<bf16>(kMaxTokens, shape.hidden),
          .squares = carver.take<double>(int64_t{shape.additions + 1} * kMaxTokens)};
}

struct ExpertWorkspace {
  narrow::Routing* routing;
  PerToken<float> logits;
  PerToken<bf16> activations;
  PerToken<float> results;
};

ExpertWorkspace carve_workspace(Carver& carver, const ExpertWeights& experts) {
  const int groups = 1 + narrow::max_routed_groups(experts, kMaxTokens);
  return {.routing = carver.take<narrow::Routing>(1),
          .logits = carver.take_rows<float>(kMaxTokens, experts.router.rows),
          .activations = carver.take_rows<bf16>(groups * kMaxTokens, experts.mlps.down.cols),
          .results = carver.take_rows<float>(groups * kMaxTokens, experts.mlps.down.rows)};
}

}  // namespace

size_t NarrowStream::state_bytes(const Shape& shape) {
  Carver carver;
  carve_state(carver, shape);
  return carver.bytes();
}

size_t NarrowStream::workspace_bytes(const Mlp& mlp) { return sizeof(bf16) * kMaxTokens * mlp.down.cols; }

size_t NarrowStream::workspace_bytes(const ExpertWeights& experts) {
  Carver carver;
  carve_workspace(carver, experts);
  return carver.bytes();
}

NarrowStream::NarrowStream(PerToken<float> residual, const Shape& shape, Norm first, const Context& context)
    : context_(context), epsilon_(first.epsilon) {
  Carver carver(context.state);
  update_ = carve_state(carver, shape);
  update_.residual = residual;
  update_.norm_weight = first.weight;
  narrow::open_stream(update_, shape.additions, context.tokens, context.stream);
}

void NarrowStream::project(const Matrix& matrix, PerToken<bf16> out) {
  narrow::multiply({matrix, normalised(), dense()}, out, context_.stream);
}

void NarrowStream::project(const Matrix& matrix, PerToken<float> out) {
  narrow::multiply({matrix, normalised(), dense()}, out, context_.stream);
}

void NarrowStream::add_projection(const Matrix& matrix, PerToken<const bf16> in, Norm next) {
  narrow::multiply_into_stream({matrix, {in}, dense()}, advance(next), context_.stream);
}

void NarrowStream::add_mlp(const Mlp& mlp, Norm next) {
  const PerToken<bf16> activations{static_cast<bf16*>(context_.workspace), mlp.down.cols};
  narrow::multiply_gated({mlp.gate_up, normalised(), dense()}, mlp.down.cols, activations, context_.stream);
  add_projection(mlp.down, activations, next);
}

void NarrowStream::add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) {
  Carver carver(context_.workspace);
  const auto [routing, logits, activations, results] = carve_workspace(carver, experts);
  const auto& [gate_up, down] = experts.mlps;

  project(experts.router, logits);
  narrow::route(experts, logits, context_.tokens, routing, distinct_experts, context_.stream);

  narrow::Groups groups{.tokens = context_.tokens,
                        .common_count = experts.has_shared() ? 1 : 0,
                        .common_matrix = experts.routed,
                        .routing = routing,
                        .max_routed = narrow::max_routed_groups(experts, context_.tokens.padded),
                        .just_routed = true};
  narrow::multiply_gated({gate_up, normalised(), groups}, down.cols, activations, context_.stream);
  groups.just_routed = false;
  narrow::multiply({down, {.values = activations, .per_group = true}, groups}, results, context_.stream);
  narrow::combine(routing, experts.picks(), results, advance(next), context_.tokens, context_.stream);
}

const narrow::StreamUpdate& NarrowStream::advance(Norm next) {
  update_.squares += kMaxTokens;
  update_.norm_weight = next.weight;
  epsilon_ = next.epsilon;
  return update_;
}

}  // namespace headrace::cuda
