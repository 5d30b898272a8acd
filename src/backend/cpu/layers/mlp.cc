#include "backend/cpu/layers/mlp.h"

#include <algorithm>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/routed_experts.h"
#include "backend/cpu/layers/router.h"

namespace headrace::cpu {

DenseMlp::DenseMlp(const GatedMlp& mlp, const std::optional<Weight>& output_gate, LayerSetup& setup)
    : mlp_(mlp, setup.weights),
      output_gate_(Projection::if_any(output_gate, setup)),
      gate_(setup.add_buffer(mlp.gate.rows)),
      up_(setup.add_buffer(mlp.up.rows)) {}

void DenseMlp::add_output(const Pass& pass, Executor& executor) const {
  const GatedProduct gated = mlp_.first_half(pass.input, executor.rows(gate_), executor.rows(up_), pass.tokens);
  executor.multiply_gated({&gated, 1});
  if (output_gate_) weigh(pass, executor, gated.up.out);
  executor.multiply({pass.into_residual(mlp_.down, gated.up.out)});
}

// `down` is linear, so its input can take the weight.
void DenseMlp::weigh(const Pass& pass, Executor& executor, Rows hidden) const {
  const Product logit = output_gate_->of(pass.input, pass.tokens, executor);
  executor.multiply({logit});
  const size_t width = mlp_.down->inputs;
  executor.for_tokens(pass.tokens, [&](int token) { rescale({hidden[token], width}, sigmoid(*logit.out[token])); });
}

namespace {

class FeedForwardLayer final : public Layer {
 public:
  FeedForwardLayer(const FeedForward& block, LayerSetup& setup)
      : Layer(block.norm), mlp_(block.mlp, std::nullopt, setup) {}

 private:
  void add_output(const Pass& pass, Executor& executor) override { mlp_.add_output(pass, executor); }

  DenseMlp mlp_;
};

class ExpertsLayer final : public Layer {
 public:
  ExpertsLayer(const Experts& block, LayerSetup& setup)
      : Layer(block.norm),
        logits_(block.router, setup),
        router_(block),
        routed_(block, setup.max_tokens * block.active, setup.weights, setup.scratch),
        picks_(setup.max_tokens * block.active),
        active_(block.active),
        first_expert_(setup.routed_experts) {
    if (const auto& latent = block.latent) {
      latent_.emplace(Latent{Projection(latent->down, setup), setup.add_buffer(latent->down.rows), Norm(latent->norm),
                             setup.weights.add(latent->up)});
    }
    if (block.shared) shared_.emplace(*block.shared, block.shared_gate, setup);
    setup.routed_experts += static_cast<int>(block.routed.size());
  }

 private:
  struct Latent {
    Projection down;
    Buffer sum;
    Norm norm;
    const Matrix* up;
  };

  void add_output(const Pass& pass, Executor& executor) override {
    const std::span<const Pick> picks = route(pass, executor);
    if (latent_) {
      add_latent(pass, executor, *latent_, picks);
    } else {
      routed_.add_token_major(pass.input, picks, pass.residual, executor);
    }
    for (int i = 0; i < std::ssize(routed_.counts()); ++i) {
      if (routed_.counts()[i] > 0) pass.reached_experts[first_expert_ + i] = 1;
    }
    if (shared_) shared_->add_output(pass, executor);
  }

  std::span<const Pick> route(const Pass& pass, Executor& executor) {
    const Product logits = logits_.of(pass.input, pass.tokens, executor);
    executor.multiply({logits});
    const std::span picks = std::span(picks_).first(pass.tokens * active_);
    executor.for_tokens(pass.tokens,
                        [&](int token) { router_.pick(logits.out[token], picks.subspan(token * active_, active_)); });
    return picks;
  }

  void add_latent(const Pass& pass, Executor& executor, const Latent& latent, std::span<const Pick> picks) {
    const Product down = latent.down.of(pass.input, pass.tokens, executor);
    executor.multiply({down});
    const Rows sum = executor.rows(latent.sum);
    std::fill(sum[0], sum[pass.tokens], 0.0F);
    routed_.add_token_major(down.out, picks, sum, executor);
    executor.for_tokens(pass.tokens, [&](int token) { latent.norm.apply(sum[token], sum[token]); });
    executor.multiply({pass.into_residual(latent.up, sum)});
  }

  Projection logits_;
  Router router_;
  RoutedExperts routed_;
  std::optional<Latent> latent_;
  std::optional<DenseMlp> shared_;
  std::vector<Pick> picks_;
  int active_;
  int first_expert_;  // Among the model's routed experts.
};

}  // namespace

std::unique_ptr<Layer> make_layer(const FeedForward& block, LayerSetup& setup) {
  return std::make_unique<FeedForwardLayer>(block, setup);
}

std::unique_ptr<Layer> make_layer(const Experts& block, LayerSetup& setup) {
  return std::make_unique<ExpertsLayer>(block, setup);
}

}  // namespace headrace::cpu
