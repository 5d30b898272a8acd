#include "backend/cpu/turn.h"

#include <utility>

#include "core/constraint.h"
#include "core/error.h"

namespace headrace::cpu {

Turn::Turn(const Row& row, LaneState& lane, std::span<const uint32_t> masks, bool traces_drafts)
    : row_(row),
      lane_(lane),
      masks_(masks),
      anchor_(lane.anchor),
      idle_(row.phase == Phase::kDecode && lane.stopped),
      scored_(row.scored.size()),
      traces_drafts_(traces_drafts) {
  const Drafts proposal = std::exchange(lane.proposal, {});
  if (row.phase == Phase::kPrefill) {
    lane.position = row.position + row.token_count();
  } else if (!idle_) {
    invariant(lane.position <= row.position, "a decoding row's position bounds its lane's");
    drafts_ = choose_drafts(anchor_, lane.position, row.guess, proposal, row.drafts);
    guessed_ = drafts_.count > 0 && row.guess.holds(anchor_, lane.position);
    row_.position = lane.position;
    row_.drafts = drafts_.count;
  }
}

Token Turn::token(int index) const {
  if (row_.phase == Phase::kPrefill) return row_.tokens[index];
  return index == 0 ? anchor_ : drafts_.tokens[index - 1];
}

void Turn::score(int index, const LogitRow& logits) {
  scored_[index] = score_token(logits, row_.scored[index], row_.top_scored_logprobs);
}

bool Turn::draw(const LogitRow& logits) {
  const int index = static_cast<int>(drawn_.size());
  const size_t words = masks_.empty() ? 0 : mask_words(static_cast<int>(logits.logits.size()));
  if (row_.phase == Phase::kDecode) ++lane_.position;
  const ScoredToken& drawn = drawn_.emplace_back(
      lane_.sampler.draw(logits, lane_.position, masks_.subspan(index * words, words), row_.top_logprobs));
  lane_.anchor = drawn.token;
  lane_.stopped = !drawn.finite || lane_.sampler.stops_at(drawn.token);
  return !lane_.stopped && index < drafts_.count && drawn.token == drafts_.tokens[index];
}

Token Turn::token_after(int index) const {
  if (row_.phase == Phase::kDecode) return drawn_[index].token;
  if (index + 1 < tokens()) return token(index + 1);
  return row_.draws ? lane_.anchor : row_.following;
}

Token Turn::last_token() const {
  return lane_.proposal.count == 0 ? lane_.anchor : lane_.proposal.tokens[lane_.proposal.count - 1];
}

bool Turn::wants_draft() const {
  return !drawn_.empty() && !lane_.stopped && !is_cut_ && lane_.proposal.count < row_.proposes;
}

void Turn::draft(const LogitRow& logits, std::optional<float> confidence) {
  confidence_ *= confidence.value_or(1);
  is_cut_ = confidence && confidence_ < row_.min_confidence;
  if (is_cut_) return;
  Drafts& proposal = lane_.proposal;
  const Token token = lane_.sampler.draft(logits, lane_.position + 1 + proposal.count);
  proposal.tokens[proposal.count++] = token;
  if (traces_drafts_) traced_.push_back({score_token(logits, token, kMaxTopLogprobs), confidence.value_or(1)});
}

void Turn::report(StepResult& result) const {
  result.scored.append_range(scored_);
  if (row_.phase == Phase::kPrefill && !row_.draws) return;
  result.runs.push_back({.count = static_cast<int>(drawn_.size()),
                         .verified = drafts_.count,
                         .guessed = guessed_,
                         .proposal = lane_.proposal});
  result.drawn.append_range(drawn_);
  result.traced.append_range(traced_);
}

}  // namespace headrace::cpu
