#include <algorithm>

#include "backend/cpu/drafter/proposer.h"

namespace headrace::cpu {
namespace {

class ChainProposer final : public Proposer {
 public:
  ChainProposer(const ChainDrafter& body, const Matrix* target_head, LayerSetup& setup)
      : Proposer(target_head, 1, 1, setup),
        body_(body),
        width_(setup.model.hidden_size),
        embedding_norm_(body.embedding_norm),
        feature_norm_(body.feature_norm),
        join_(body.join ? setup.weights.add(*body.join) : nullptr),
        joint_(setup.add_buffer(2 * width_)),
        attention_(setup.make_transient(body.attention)),
        mlp_(setup.make_transient(body.mlp)) {}

 private:
  void cache(const Pass& pass, Rows features, std::span<const Token> following, Executor& executor) override {
    executor.for_tokens(pass.tokens,
                        [&](int token) { enter(pass, token, features[token], following[token], executor); });
    attention_->cache(lead_to_attention(pass, executor), executor);
  }

  // The first pass runs each seat's last committed token again, this time through all of the layer.
  void propose(std::span<const Seat> seats, Executor& executor) override {
    for (int drafted = 0; !seats.empty(); ++drafted) {
      const Pass pass = pass_of(seats, drafted - 1, 1);
      const Rows fed_back = body_.feeds_back_normed ? pass.input : pass.residual;
      executor.for_tokens(pass.tokens, [&](int i) {
        enter(pass, i, drafted == 0 ? seats[i].feature : fed_back[i], seats[i].turn->last_token(), executor);
      });
      attention_->add_output(lead_to_attention(pass, executor), executor);
      mlp_->run(pass, pass.residual, executor);

      executor.for_tokens(pass.tokens, [&](int i) { final_norm().apply(pass.residual[i], pass.input[i]); });
      head().project(pass.input, pass.tokens, executor);
      executor.pool().run(pass.tokens, [&](int i, int thread) { draw(seats[i], i, std::nullopt, thread, executor); });
      while (!seats.empty() && !seats.back().turn->wants_draft()) seats = seats.first(seats.size() - 1);
    }
  }

  // Writes a token's joint input, and EAGLE-3's stream.
  void enter(const Pass& pass, int token, const float* feature, Token next, const Executor& executor) const {
    float* embedded = executor.rows(joint_)[token];
    float* normed = embedded + width_;
    read_row(drafter().embedding.table, next, embedded);
    embedding_norm_.apply(embedded, embedded);
    feature_norm_.apply(feature, normed);
    const float* start = body_.starts_from_normed_feature ? normed : feature;
    if (join_ == nullptr && start != pass.residual[token]) std::copy_n(start, width_, pass.residual[token]);
  }

  // Returns the pass with the attention block's input.
  Pass lead_to_attention(Pass pass, Executor& executor) const {
    if (join_ == nullptr) {
      pass.input = executor.rows(joint_);
    } else {
      executor.multiply({{join_, executor.rows(joint_), pass.residual, pass.tokens}});
      attention_->normalize(pass, pass.residual, executor);
    }
    return pass;
  }

  const ChainDrafter& body_;
  int width_;
  Norm embedding_norm_, feature_norm_;
  const Matrix* join_;
  Buffer joint_;
  std::unique_ptr<AttentionLayer> attention_;
  std::unique_ptr<Layer> mlp_;
};

}  // namespace

std::unique_ptr<Proposer> make_proposer(const ChainDrafter& body, const Matrix* target_head, LayerSetup& setup) {
  return std::make_unique<ChainProposer>(body, target_head, setup);
}

}  // namespace headrace::cpu
