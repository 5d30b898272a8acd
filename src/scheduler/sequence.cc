#include "scheduler/sequence.h"

#include <algorithm>
#include <utility>

namespace headrace {

Sequence::Sequence(Demand demand)
    : tokens_(std::move(demand.prompt)),
      prompt_length_(length()),
      final_length_(length() + demand.max_tokens),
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
  if (prefilling()) {
    row.following = tokens_[position_];
  } else if (position_ < final_length_) {
    row.draws = true;
    row.top_logprobs = logprobs_;
  }
  auto closed_chunk = drafts_in_flight_ == 0 ? seat_->close_chunk(position_, tokens_ahead()) : nullptr;
  if (closed_chunk) row.chunk_pages = closed_chunk->pages();
  return {row, std::move(closed_chunk)};
}

void Sequence::grant(Row& row, const DraftWish& wish, int budget, int max_model_len) {
  const bool has_own_chunk_pages = row.chunk_pages.data() != seat_->chunk_pages().data();
  if (row.phase == Phase::kDecode) add_drafts(row, wish, budget);
  if (row.draws) add_proposal(row, wish, max_model_len);
  row.kv_pages = seat_->kv_pages();
  if (!has_own_chunk_pages) row.chunk_pages = seat_->chunk_pages();
}

// Drafts stop short of a chunk's last token. The row that runs it is then a plain one, and the row after that is
// planned when no draft is in flight, so it is never in doubt which chunk a row lies in.
void Sequence::add_drafts(Row& row, const DraftWish& wish, int budget) {
  const int within_chunk = seat_->row_length(row.position, wish.drafts + 2) - 2;
  int drafts = std::min({within_chunk, budget, final_length_ - 1 - position_});
  while (drafts > 0 && !seat_->make_room(position_, drafts)) --drafts;
  if (drafts <= 0) return;
  position_ += drafts;
  drafts_in_flight_ += drafts;
  row.drafts = drafts;
  row.guess = wish.guess;
}

void Sequence::add_proposal(Row& row, const DraftWish& wish, int max_model_len) {
  const int proposes = std::min(wish.proposes, final_length_ - 2 - (position_ - drafts_in_flight_));
  const int reach = seat_->drafter_reach();
  if (proposes <= 0 || position_ + reach > max_model_len || !seat_->make_room(position_, reach)) return;
  row.proposes = proposes;
  row.min_confidence = wish.min_confidence;
}

void Sequence::land(int drafts, std::span<const ScoredToken> drawn) {
  for (const ScoredToken& token : drawn) tokens_.push_back(token.token);
  position_ -= 1 + drafts - static_cast<int>(drawn.size());
  drafts_in_flight_ -= drafts;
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
