#include "backend/cuda/narrow/narrow_stream.h"

#include "backend/cuda/runtime/memory.h"

namespace headrace::cuda {
namespace {

using narrow::kMaxTokens;

// Experts have a sum of squares for the latent, and two for the stream.
constexpr int kMaxUpdatesPerBlock = 3;

narrow::StreamUpdate carve_state(Carver& carver, const NarrowStream::Shape& shape) {
  return {.hidden = shape.hidden,
          .weighted = carver.take_rows<bf16>(kMaxTokens, shape.hidden),
          .squares = carver.take<double>(int64_t{kMaxUpdatesPerBlock * shape.blocks + 1} * kMaxTokens)};
}

}  // namespace

struct NarrowStream::ExpertWorkspace {
  narrow::Routing* routing;
  PerToken<float> logits;
  PerToken<bf16> activations;
  PerToken<float> results;
  PerToken<bf16> shared_activations;
  PerToken<bf16> latents;  // The routed experts' input, and then their sum.

  ExpertWorkspace(Carver& carver, const ExpertWeights& experts) {
    const int rows = (1 + narrow::max_routed_groups(experts, kMaxTokens)) * kMaxTokens;
    routing = carver.take<narrow::Routing>(1);
    logits = carver.take_rows<float>(kMaxTokens, experts.router.rows);
    activations = carver.take_rows<bf16>(rows, experts.mlps.down.cols);
    results = carver.take_rows<float>(rows, experts.mlps.down.rows);
    shared_activations =
        carver.take_rows<bf16>(kMaxTokens, experts.separate_shared ? experts.separate_shared->down.cols : 0);
    latents = carver.take_rows<bf16>(kMaxTokens, experts.latent ? experts.latent->down.rows : 0);
  }
};

size_t NarrowStream::state_bytes(const Shape& shape) {
  Carver carver;
  carve_state(carver, shape);
  return carver.bytes();
}

size_t NarrowStream::workspace_bytes(const Mlp& mlp) { return sizeof(bf16) * kMaxTokens * mlp.down.cols; }

size_t NarrowStream::workspace_bytes(const ExpertWeights& experts) {
  Carver carver;
  const ExpertWorkspace measured(carver, experts);
  return carver.bytes();
}

NarrowStream::NarrowStream(PerToken<float> source, PerToken<float> residual, const Shape& shape, Norm first,
                           const Context& context)
    : context_(context), epsilon_(first.epsilon) {
  Carver carver(context.state);
  update_ = carve_state(carver, shape);
  update_.residual = source;
  update_.norm_weight = first.weight;
  narrow::open_stream(update_, kMaxUpdatesPerBlock * shape.blocks, context.tokens, context.stream);
  update_.residual = residual;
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
  narrow::multiply_gated({mlp.gate_up, normalised(), dense()}, mlp.down.cols, mlp.activation, activations,
                         context_.stream);
  add_projection(mlp.down, activations, next);
}

void NarrowStream::add_experts(const ExpertWeights& experts, int* distinct_experts, Norm next) {
  Carver carver(context_.workspace);
  const ExpertWorkspace workspace(carver, experts);
  const auto& shared = experts.separate_shared;
  const auto& latent = experts.latent;

  // All that reads the stream comes before the first addition to it. Routing comes first, so that dense weights load
  // while it runs, and routed ones while those are multiplied.
  const narrow::Input input = normalised();
  project(experts.router, workspace.logits);
  narrow::route(experts, workspace.logits, context_.tokens, workspace.routing, distinct_experts, context_.stream);
  narrow::Groups dense_groups{.tokens = context_.tokens, .just_routed = true};
  if (latent) {
    narrow::multiply({latent->down, input, dense_groups}, workspace.latents, context_.stream);
    dense_groups.just_routed = false;
  }
  if (shared) {
    narrow::multiply_gated({shared->gate_up, input, dense_groups}, shared->down.cols, shared->activation,
                           workspace.shared_activations, context_.stream);
  }

  if (latent) {
    const narrow::StreamUpdate sum{.hidden = latent->up.cols,
                                   .norm_weight = latent->norm.weight,
                                   .weighted = workspace.latents,
                                   .squares = advance(next).squares};
    run_routed(experts, {workspace.latents}, /*just_routed=*/false, workspace, sum);
    narrow::multiply_into_stream({latent->up, {sum.weighted, false, sum.squares, latent->norm.epsilon}, dense()},
                                 advance(next), context_.stream);
  } else {
    run_routed(experts, input, /*just_routed=*/!shared, workspace, advance(next));
  }
  if (shared) add_projection(shared->down, workspace.shared_activations, next);
}

void NarrowStream::add_routed(const ExpertWeights& experts, const RoutedInput& input, int* distinct_experts,
                              Norm next) {
  Carver carver(context_.workspace);
  const ExpertWorkspace workspace(carver, experts);
  narrow::route(experts, input.logits, context_.tokens, workspace.routing, distinct_experts, context_.stream);
  run_routed(experts, {input.values}, /*just_routed=*/true, workspace, advance(next));
}

void NarrowStream::run_routed(const ExpertWeights& experts, narrow::Input input, bool just_routed,
                              const ExpertWorkspace& workspace, const narrow::StreamUpdate& sum) const {
  const auto& [gate_up, down, activation] = experts.mlps;
  narrow::Groups groups{.tokens = context_.tokens,
                        .common_count = experts.has_shared() ? 1 : 0,
                        .common_matrix = experts.held(),
                        .routing = workspace.routing,
                        .max_routed = narrow::max_routed_groups(experts, context_.tokens.padded),
                        .routed_blocks = narrow::likely_routed_groups(experts, context_.tokens.padded),
                        .just_routed = just_routed};
  if (experts.scales_input) input.factors = workspace.routing->input_factors;
  narrow::multiply_gated({gate_up, input, groups}, down.cols, activation, workspace.activations, context_.stream);
  groups.just_routed = false;
  narrow::multiply({down, {.values = workspace.activations, .per_group = true}, groups}, workspace.results,
                   context_.stream);
  narrow::combine(workspace.routing, experts.picks(), workspace.results, sum, context_.tokens, context_.stream);
}

const narrow::StreamUpdate& NarrowStream::advance(Norm next) {
  update_.squares += kMaxTokens;
  update_.norm_weight = next.weight;
  epsilon_ = next.epsilon;
  return update_;
}

}  // namespace headrace::cuda
