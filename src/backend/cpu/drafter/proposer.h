// A proposer is a neural drafter, prepared for the CPU.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/head.h"
#include "backend/cpu/layers/layer.h"
#include "backend/cpu/turn.h"

namespace headrace::cpu {

// Follows each of the target's passes with passes of its own, in the same stream and input buffers: one that only
// caches the committed tokens, and those that draft.
class Proposer {
 public:
  Proposer(const Proposer&) = delete;
  Proposer& operator=(const Proposer&) = delete;
  virtual ~Proposer() = default;

  // `turns` has one for each of the segments of `target`, and they have made their draws.
  void follow(const Pass& target, std::span<Turn* const> turns, Rows features, Executor& executor);

 protected:
  // A row that proposes.
  struct Seat {
    Turn* turn;
    const float* feature;  // Of its last committed token.
  };

  // In a pass that drafts, a seat has up to `seat_tokens` tokens and `seat_logits` rows of logits.
  Proposer(const Matrix* target_head, int seat_tokens, int seat_logits, LayerSetup& setup);

  // A pass in which each seat has `tokens` tokens, from `offset` positions after its anchor on.
  Pass pass_of(std::span<const Seat> seats, int offset, int tokens);

  // Has the seat draw a draft from a row of the head's tile.
  void draw(const Seat& seat, int row, std::optional<float> confidence, int thread, const Executor& executor) const;

  const Drafter& drafter() const { return drafter_; }
  const Norm& final_norm() const { return final_norm_; }
  const Head& head() const { return head_; }

 private:
  // `following` has the token after each of the pass's.
  virtual void cache(const Pass& pass, Rows features, std::span<const Token> following, Executor& executor) = 0;
  // The seats that want the most drafts come first.
  virtual void propose(std::span<const Seat> seats, Executor& executor) = 0;

  const Drafter& drafter_;
  Norm final_norm_;
  Head head_;
  int max_seats_;  // In a pass.

  Pass target_;
  std::vector<Segment> segments_;
  std::vector<Token> following_;
  std::vector<Seat> seats_;
};

std::unique_ptr<Proposer> make_proposer(const ChainDrafter& body, const Matrix* target_head, LayerSetup& setup);
std::unique_ptr<Proposer> make_proposer(const BlockDrafter& body, const Matrix* target_head, LayerSetup& setup);

}  // namespace headrace::cpu
