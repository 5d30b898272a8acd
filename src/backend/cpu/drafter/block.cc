#include <algorithm>

#include "backend/cpu/drafter/proposer.h"
#include "backend/cpu/kernels/vector.h"

namespace headrace::cpu {
namespace {

// Makes a slot's logits depend on the token before its draft. It works on rows of h | embed[x].
class MarkovHead {
 public:
  MarkovHead(const BlockDrafter::Markov& markov, LayerSetup& setup)
      : table_(markov.embed),
        width_(setup.model.hidden_size),
        project_(setup.weights.add(markov.project)),
        gate_(Projection::if_any(markov.gate, setup)),
        gate_bias_(markov.gate_bias ? read_vector(*markov.gate_bias) : std::vector<float>()),
        gated_(setup.add_buffer(table_.cols)) {}

  void embed(Token before, float* slot) const { read_row(table_, before, slot + width_); }

  void add_to(Rows logits, Rows slots, int count, Executor& executor) const {
    const Rows in = gate_ ? gated(slots, count, executor) : slots.from(0, width_);
    executor.multiply({{.matrix = project_, .in = in, .out = logits, .tokens = count, .accumulates = true}});
  }

 private:
  Rows gated(Rows slots, int count, Executor& executor) const {
    const Product gate = gate_->of(slots, count, executor);
    executor.multiply({gate});
    const Rows out = executor.rows(gated_);
    const size_t rank = table_.cols;
    executor.for_tokens(count, [&](int i) {
      add_scaled(gate_bias_, 1, gate.out[i]);
      std::copy_n(slots[i] + width_, rank, out[i]);
      apply_sigmoid_gate({out[i], rank}, gate.out[i]);
    });
    return out;
  }

  const Weight& table_;
  int width_;
  const Matrix* project_;
  std::optional<Projection> gate_;
  std::vector<float> gate_bias_;
  Buffer gated_;
};

// The length of its weight says whether it reads beyond h.
class ConfidenceHead {
 public:
  explicit ConfidenceHead(const BlockDrafter::Confidence& confidence)
      : weight_(read_vector(confidence.weight)), bias_(read_vector(confidence.bias).front()) {}

  float of(const float* slot) const { return sigmoid(dot(weight_, slot) + bias_); }

 private:
  std::vector<float> weight_;
  float bias_;
};

class BlockProposer final : public Proposer {
 public:
  BlockProposer(const BlockDrafter& body, const Matrix* target_head, LayerSetup& setup)
      : Proposer(target_head, body.block_size, setup.model.drafter->max_drafts, setup),
        body_(body),
        context_norm_(body.context_norm),
        confidence_(body.confidence),
        slots_(
            setup.scratch.add(head().rows(), setup.model.hidden_size + (body.markov ? body.markov->embed.cols : 0))) {
    if (body.markov) markov_.emplace(*body.markov, setup);
    for (const BlockDrafter::Layer& layer : body.layers) {
      const Sight sight{.causal = layer.causal, .window = layer.window};
      layers_.push_back({setup.make_transient(layer.attention, sight), setup.make_transient(layer.mlp)});
    }
  }

 private:
  struct Layers {
    std::unique_ptr<AttentionLayer> attention;
    std::unique_ptr<Layer> mlp;
  };

  void cache(const Pass& pass, Rows features, std::span<const Token> /*following*/, Executor& executor) override {
    executor.for_tokens(pass.tokens, [&](int token) { context_norm_.apply(features[token], pass.input[token]); });
    for (const Layers& layer : layers_) layer.attention->cache(pass, executor);
  }

  // The block's keys and values land beyond the committed tokens, where the next context overwrites them.
  void propose(std::span<const Seat> seats, Executor& executor) override {
    const int size = body_.block_size;
    const Pass pass = pass_of(seats, 0, size);
    executor.for_tokens(pass.tokens, [&](int token) {
      const Token input = token % size == 0 ? seats[token / size].turn->lane().anchor : body_.mask_token;
      read_row(drafter().embedding.table, input, pass.residual[token]);
    });
    for (const Layers& layer : layers_) {
      layer.attention->run(pass, pass.residual, executor);
      layer.mlp->run(pass, pass.residual, executor);
    }

    // From here on, the seats' first drafts have the first rows, their second drafts the next, and so on.
    const int count = static_cast<int>(seats.size());
    const int rows = count * seats.front().turn->row().proposes;
    const int first_slot = body_.anchor_drafts ? 0 : 1;
    const Rows slots = executor.rows(slots_);
    executor.for_tokens(rows, [&](int row) {
      final_norm().apply(pass.residual[row % count * size + first_slot + row / count], slots[row]);
    });
    const Rows logits = head().project(slots, rows, executor);
    for (int first = 0; first < rows; first += count) draw_each(seats, first, logits, executor);
  }

  void draw_each(std::span<const Seat> seats, int first_row, Rows logits, Executor& executor) const {
    const int count = static_cast<int>(seats.size());
    const Rows slots = executor.rows(slots_).from(first_row);
    if (markov_) {
      executor.for_tokens(count, [&](int i) { markov_->embed(seats[i].turn->last_token(), slots[i]); });
      markov_->add_to(logits.from(first_row), slots, count, executor);
    }
    executor.pool().run(count, [&](int i, int thread) {
      if (!seats[i].turn->wants_draft()) return;
      const auto confidence = confidence_ ? std::optional(confidence_->of(slots[i])) : std::nullopt;
      draw(seats[i], first_row + i, confidence, thread, executor);
    });
  }

  const BlockDrafter& body_;
  Norm context_norm_;
  std::optional<MarkovHead> markov_;
  std::optional<ConfidenceHead> confidence_;
  Buffer slots_;
  std::vector<Layers> layers_;
};

}  // namespace

std::unique_ptr<Proposer> make_proposer(const BlockDrafter& body, const Matrix* target_head, LayerSetup& setup) {
  return std::make_unique<BlockProposer>(body, target_head, setup);
}

}  // namespace headrace::cpu
