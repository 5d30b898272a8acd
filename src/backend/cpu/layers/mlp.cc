#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/layer.h"

namespace headrace::cpu {
namespace {

struct Mlp {
  Mlp(const GatedMlp& mlp, WeightStore& weights)
      : gate(weights.add(mlp.gate)), up(weights.add(mlp.up)), down(weights.add(mlp.down)) {}

  // Leaves the input of `down` in `up_out`.
  GatedProduct first_half(Rows in, Rows gate_out, Rows up_out, int tokens, const int* gather = nullptr) const {
    return {{.matrix = gate, .in = in, .out = gate_out, .tokens = tokens, .gather = gather},
            {.matrix = up, .in = in, .out = up_out, .tokens = tokens, .gather = gather}};
  }

  const Matrix *gate, *up, *down;
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// An MLP that every token goes through. With an `output_gate`, its output is weighted by sigmoid(output_gate(x)).
class DenseMlp {
 public:
  DenseMlp(const GatedMlp& mlp, const std::optional<Weight>& output_gate, LayerSetup& setup)
      : mlp_(mlp, setup.weights),
        output_gate_(Projection::if_any(output_gate, setup)),
        gate_(setup.add_buffer(mlp.gate.rows)),
        up_(setup.add_buffer(mlp.up.rows)) {}

  void add_output(const Pass& pass, Executor& executor) const {
    const GatedProduct gated = mlp_.first_half(pass.input, executor.rows(gate_), executor.rows(up_), pass.tokens);
    executor.multiply_gated({&gated, 1});
    if (output_gate_) weigh(pass, executor, gated.up.out);
    executor.multiply({pass.into_residual(mlp_.down, gated.up.out)});
  }

 private:
  // `down` is linear, so its input can take the weight.
  void weigh(const Pass& pass, Executor& executor, Rows hidden) const {
    const Product logit = output_gate_->of(pass.input, pass.tokens, executor);
    executor.multiply({logit});
    executor.for_tokens(pass.tokens, [&](int token) {
      const float weight = sigmoid(*logit.out[token]);
      for (float& value : std::span(hidden[token], mlp_.down->inputs)) value *= weight;
    });
  }

  Mlp mlp_;
  std::optional<Projection> output_gate_;
  Buffer gate_, up_;
};

class FeedForwardLayer final : public Layer {
 public:
  FeedForwardLayer(const FeedForward& block, LayerSetup& setup)
      : Layer(block.norm), mlp_(block.mlp, std::nullopt, setup) {}

 private:
  void add_output(const Pass& pass, Executor& executor) override { mlp_.add_output(pass, executor); }

  DenseMlp mlp_;
};

// Groups the tokens by expert, so that each expert's weights are read once.
class ExpertsLayer final : public Layer {
 public:
  ExpertsLayer(const Experts& block, LayerSetup& setup)
      : Layer(block.norm),
        block_(block),
        router_(block.router, setup),
        selection_bias_(block.selection_bias ? read_vector(*block.selection_bias)
                                             : std::vector<float>(block.routed.size())),
        first_expert_(setup.routed_experts),
        picks_(setup.max_tokens * block.active),
        grouped_tokens_(picks_.size()),
        gate_(setup.scratch.add(std::ssize(picks_), block.routed.front().gate.rows)),
        up_(setup.scratch.add(std::ssize(picks_), block.routed.front().up.rows)),
        down_(setup.scratch.add(std::ssize(picks_), setup.model.hidden_size)) {
    for (const GatedMlp& expert : block.routed) routed_.emplace_back(expert, setup.weights);
    if (block.shared) shared_.emplace(*block.shared, block.shared_gate, setup);
    setup.routed_experts += experts();
  }

 private:
  struct Pick {
    int expert;
    float weight;
    int row;  // In the buffers, where an expert's tokens are together.
  };

  int experts() const { return static_cast<int>(routed_.size()); }
  std::span<Pick> picks_of(int token) { return std::span(picks_).subspan(token * block_.active, block_.active); }

  void add_output(const Pass& pass, Executor& executor) override {
    const Product router = router_.of(pass.input, pass.tokens, executor);
    executor.multiply({router});
    executor.for_tokens(pass.tokens, [&](int token) {
      const std::span scores(router.out[token], routed_.size());
      score(scores);
      pick_best(scores, picks_of(token));
    });
    group_by_expert(pass, executor);
    executor.multiply_gated(first_halves_);
    executor.multiply(second_halves_);

    const Rows down = executor.rows(down_);
    const size_t hidden = routed_.front().down->outputs;
    executor.for_tokens(pass.tokens, [&](int token) {
      for (const Pick& pick : picks_of(token)) add_scaled({down[pick.row], hidden}, pick.weight, pass.residual[token]);
    });
    if (shared_) shared_->add_output(pass, executor);
  }

  // Replaces the router's logits by the experts' scores.
  void score(std::span<float> logits) const {
    if (block_.scoring == Experts::Scoring::kSigmoid) {
      for (float& logit : logits) logit = sigmoid(logit);
      return;
    }
    const auto total = static_cast<float>(exponentiate(logits, std::ranges::max(logits), 1, logits.data()));
    for (float& power : logits) power /= total;
  }

  // Keeps the best experts so far in order. Even NaN scores leave distinct, valid experts.
  void pick_best(std::span<const float> scores, std::span<Pick> picks) const {
    const auto merit = [&](const Pick& pick) { return pick.weight + selection_bias_[pick.expert]; };
    for (int expert = 0; expert < experts(); ++expert) {
      const Pick candidate{.expert = expert, .weight = scores[expert]};
      int place = std::min(expert, block_.active);
      for (; place > 0 && merit(candidate) > merit(picks[place - 1]); --place) {
        if (place < block_.active) picks[place] = picks[place - 1];
      }
      if (place < block_.active) picks[place] = candidate;
    }
    float total = 0;
    for (const Pick& pick : picks) total += pick.weight;
    for (Pick& pick : picks) pick.weight *= block_.scale / (block_.renormalize ? total + 1e-20F : 1);
  }

  void group_by_expert(const Pass& pass, const Executor& executor) {
    const std::span picks(picks_.data(), pass.tokens * block_.active);
    next_row_.assign(experts(), 0);
    for (const Pick& pick : picks) ++next_row_[pick.expert];

    first_halves_.clear();
    second_halves_.clear();
    for (int expert = 0, row = 0; expert < experts(); ++expert) {
      const int tokens = std::exchange(next_row_[expert], row);
      if (tokens == 0) continue;
      const Mlp& mlp = routed_[expert];
      const Rows up = executor.rows(up_).from(row);
      first_halves_.push_back(
          mlp.first_half(pass.input, executor.rows(gate_).from(row), up, tokens, &grouped_tokens_[row]));
      second_halves_.push_back({mlp.down, up, executor.rows(down_).from(row), tokens});
      pass.reached_experts[first_expert_ + expert] = 1;
      row += tokens;
    }

    for (int i = 0; i < std::ssize(picks); ++i) {
      picks[i].row = next_row_[picks[i].expert]++;
      grouped_tokens_[picks[i].row] = i / block_.active;
    }
  }

  const Experts& block_;
  Projection router_;
  std::vector<float> selection_bias_;
  std::vector<Mlp> routed_;
  std::optional<DenseMlp> shared_;
  int first_expert_;  // Among the model's routed experts.

  std::vector<Pick> picks_;
  std::vector<int> grouped_tokens_, next_row_;
  Buffer gate_, up_, down_;
  std::vector<GatedProduct> first_halves_;
  std::vector<Product> second_halves_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const FeedForward& block, LayerSetup& setup) {
  return std::make_unique<FeedForwardLayer>(block, setup);
}

std::unique_ptr<Layer> make_layer(const Experts& block, LayerSetup& setup) {
  return std::make_unique<ExpertsLayer>(block, setup);
}

}  // namespace headrace::cpu
