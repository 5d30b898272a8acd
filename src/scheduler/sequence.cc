#include "scheduler/sequence.h"

#include <algorithm>
#include <utility>

namespace headrace {

Sequence::Sequence(Demand demand)
    : tokens_(std::move(demand.prompt)),
      prompt_length_(length()),
      draws_left_(demand.max_tokens),
      logprobs_(demand.logprobs),
      prompt_logprobs_(demand.prompt_logprobs) {}

void Sequence::sit(std::shared_ptr<Seat> seat) {
  seat_ = std::move(seat);
  position_ = 0;
  prefill_end_ = length();
}

PlannedRow Sequence::plan_row(int budget) {
  Row row{.lane = seat_->lane(),
          .phase = prefilling() ? Phase::kPrefill : Phase::kDecode,
          .position = position_,
          .kv_pages = seat_->kv_pages(),
          .chunk_pages = seat_->chunk_pages(),
          .write_state = seat_->state()};
  if (position_ > 0) row.read_state = seat_->state();
  if (row.phase == Phase::kPrefill) {
    const int count = seat_->row_length(position_, std::min(budget, prefill_end_ - position_));
    row.tokens = std::span(tokens_).subspan(position_, count);
    if (prompt_logprobs_) plan_scores(row);
  }
  position_ += row.token_count();
  if (!prefilling() && draws_left_ > 0) {
    --draws_left_;
    row.draws = true;
    row.top_logprobs = logprobs_;
  }
  auto closed_chunk = seat_->close_chunk(position_, std::max(prefill_end_ - position_, 1));
  if (closed_chunk) row.chunk_pages = closed_chunk->pages();
  return {row, std::move(closed_chunk)};
}

void Sequence::plan_scores(Row& row) {
  const int end = std::min(row.position + row.token_count(), prompt_length_ - 1);
  if (end <= scored_) return;
  row.scored = prompt().subspan(scored_ + 1, end - scored_);
  row.first_scored = scored_ - row.position;
  row.top_scored_logprobs = *prompt_logprobs_;
  scored_ = end;
}

}  // namespace headrace
