#include "backend/cpu/drafter/proposer.h"

#include <algorithm>
#include <functional>

namespace headrace::cpu {

Proposer::Proposer(const Matrix* target_head, int seat_tokens, int seat_logits, LayerSetup& setup)
    : drafter_(*setup.model.drafter),
      final_norm_(drafter_.logits.norm),
      head_(drafter_.logits.head.name == setup.model.logits.head.name ? target_head
                                                                      : setup.weights.add(drafter_.logits.head),
            setup),
      max_seats_(std::min(setup.max_tokens / seat_tokens, head_.rows() / seat_logits)) {
  setup.rotated_frequencies.clear();  // Its passes have positions of their own.
}

void Proposer::follow(const Pass& target, std::span<Turn* const> turns, Rows features, Executor& executor) {
  target_ = target;
  segments_.assign(target.segments.begin(), target.segments.end());
  following_.assign(target.tokens, 0);
  seats_.clear();
  for (size_t index = 0; index < segments_.size(); ++index) {
    Segment& segment = segments_[index];
    Turn* turn = turns[index];
    const bool proposes = segment.ends_row() && turn->wants_draft();
    segment.tokens = std::min(segment.tokens, turn->lane().position - segment.position);
    for (int i = 0; i < segment.tokens; ++i)
      following_[segment.first_token + i] = turn->token_after(segment.done() + i);
    if (proposes) seats_.push_back({turn, features[segment.first_token + segment.tokens - 1]});
  }
  Pass context = target;
  context.segments = segments_;
  cache(context, features, following_, executor);

  std::ranges::sort(seats_, std::greater(), [](const Seat& seat) { return seat.turn->row().proposes; });
  for (size_t first = 0; first < seats_.size(); first += max_seats_) {
    propose(std::span(seats_).subspan(first, std::min<size_t>(max_seats_, seats_.size() - first)), executor);
  }
}

Pass Proposer::pass_of(std::span<const Seat> seats, int offset, int tokens) {
  segments_.clear();
  Pass pass = target_;
  pass.tokens = 0;
  for (const Seat& seat : seats) {
    segments_.push_back({&seat.turn->row(), pass.tokens, tokens, seat.turn->lane().position + offset});
    pass.tokens += tokens;
  }
  pass.segments = segments_;
  return pass;
}

// A reduced head's logits are spread over the whole vocabulary, so that each token meets its own noise.
void Proposer::draw(const Seat& seat, int row, std::optional<float> confidence, int thread,
                    const Executor& executor) const {
  LogitRow logits = head_.logits(row, thread, executor);
  if (!drafter_.head_tokens.empty()) {
    const std::span spread(logits.adjusted, logits.logits.size());
    std::ranges::fill(spread, kRemoved);
    for (size_t i = 0; i < drafter_.head_tokens.size(); ++i) spread[drafter_.head_tokens[i]] = logits.logits[i];
    logits.logits = spread;
  }
  seat.turn->draft(logits, confidence);
}

}  // namespace headrace::cpu
