#include "backend/cpu/layers/mlp.h"

#include <algorithm>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/peer_tokens.h"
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
  void add_output(const Pass& pass, Executor& executor) override {
    pass.add_over_group(executor, [&] { mlp_.add_output(pass, executor); });
  }

  DenseMlp mlp_;
};

int groups_served(const Experts& block, const LayerSetup& setup) {
  return block.spans_groups ? setup.model.place.layout.data : 1;
}

class ExpertsLayer final : public Layer {
 public:
  ExpertsLayer(const Experts& block, LayerSetup& setup)
      : Layer(block.norm),
        logits_(block.router, setup),
        router_(block),
        routed_(block, groups_served(block, setup) * setup.max_tokens * block.active, setup.weights, setup.scratch),
        picks_(setup.max_tokens * block.active),
        active_(block.active),
        first_expert_(setup.routed_experts) {
    if (const auto& latent = block.latent) {
      latent_.emplace(Latent{Projection(latent->down, setup),
                             setup.add_buffer(round_up(latent->down.rows, kPanelWidth) + latent->up.rows),
                             Norm(latent->norm), setup.weights.add(latent->up)});
    }
    if (block.spans_groups) peers_.emplace(block, setup);
    if (block.shared) shared_.emplace(*block.shared, block.shared_gate, setup);
    setup.routed_experts += static_cast<int>(block.routed.size());
  }

 private:
  struct Latent {
    Projection down;
    Buffer sums;  // m | the shared expert's output
    Norm norm;
    const Matrix* up;
  };

  void add_output(const Pass& pass, Executor& executor) override {
    const std::span<const Pick> picks = route(pass, executor);
    if (latent_) {
      add_latent(pass, executor, *latent_, picks);
    } else {
      pass.add_over_group(executor, [&] {
        add_routed(pass, pass.input, picks, pass.residual, executor);
        if (shared_) shared_->add_output(pass, executor);
      });
    }
    for (int i = 0; i < std::ssize(routed_.counts()); ++i) {
      if (routed_.counts()[i] > 0) pass.reached_experts[first_expert_ + i] = 1;
    }
  }

  std::span<const Pick> route(const Pass& pass, Executor& executor) {
    const Product logits = logits_.of(pass.input, pass.tokens, executor);
    executor.multiply({logits});
    const std::span picks = std::span(picks_).first(pass.tokens * active_);
    executor.for_tokens(pass.tokens,
                        [&](int token) { router_.pick(logits.out[token], picks.subspan(token * active_, active_)); });
    return picks;
  }

  void add_routed(const Pass& pass, Rows in, std::span<const Pick> picks, Rows sum, Executor& executor) {
    if (peers_) return peers_->add(routed_, pass, in, picks, sum, executor);
    routed_.add_token_major(in, picks, sum, executor);
  }

  // The norm needs the finished sum. What follows it is the same on all ranks, so one collective serves the block.
  void add_latent(const Pass& pass, Executor& executor, const Latent& latent, std::span<const Pick> picks) {
    const Product down = latent.down.of(pass.input, pass.tokens, executor);
    executor.multiply({down});
    const Rows sums = executor.rows(latent.sums);
    Pass aside = pass;
    aside.residual = sums.from(0, round_up(latent.up->inputs, kPanelWidth));
    std::fill(sums[0], sums[pass.tokens], 0.0F);
    add_routed(pass, down.out, picks, sums, executor);
    if (shared_) shared_->add_output(aside, executor);
    executor.exchange().sum(sums, pass.tokens);

    const size_t hidden = latent.up->outputs;
    executor.for_tokens(pass.tokens, [&](int token) {
      latent.norm.apply(sums[token], sums[token]);
      add_scaled({aside.residual[token], hidden}, 1, pass.residual[token]);
    });
    executor.multiply({pass.into_residual(latent.up, sums)});
  }

  Projection logits_;
  Router router_;
  RoutedExperts routed_;
  std::optional<PeerTokens> peers_;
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
