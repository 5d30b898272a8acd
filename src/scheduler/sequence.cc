#include "scheduler/sequence.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace headrace {
namespace {

// With the drafts that may come on top, no token of a reply is more than four spacings from a checkpoint.
constexpr int kSpacingsInReplies = 3;

}  // namespace

Sequence::Sequence(Demand demand, const Commons& commons)
    : commons_(commons),
      tokens_(std::move(demand.prompt)),
      prompt_length_(length()),
      final_length_(length() + demand.max_tokens),
      logprobs_(demand.logprobs),
      prompt_logprobs_(demand.prompt_logprobs),
      salt_(std::move(demand.cache_salt)),
      boundaries_(std::move(demand.boundaries)),
      exports_(demand.exports),
      imports_(demand.imports),
      exported_state_(commons.seats.arena()) {
  exports_ &= pages_to_sit() <= commons.seats.arena().pages();
}

Prefix Sequence::wanted_prefix() const {
  return {salt_, tokens_, scored_ < prompt_length_ - 1 ? prompt_logprobs_ : std::nullopt};
}

void Sequence::sit(SequenceId id, const Match& match) {
  Hit hit = commons_.cache.claim(wanted_prefix(), match);
  path_.emplace(std::move(hit.path));
  if (imports_ && !started_ && match.position < handover_position()) start_import(id, hit.caches, match.position);
  position_ = import_ ? import_->position : match.position;
  seat_ = commons_.seats.take(std::move(hit.caches), position_, length());
  if (exports_) invariant(exported_state_.grow_to(commons_.seats.layout().state_pages), "an export fits");
  sound_ = last_checkpoint_ = match.position;
  prefill_end_ = length();
  if (!started_) {
    cached_tokens_ = position_;
    imported_tokens_ = position_ - match.position;
  }
  if (std::ssize(hit.scores) > scored_) {
    scores_ = std::move(hit.scores);
    scored_ = match.position;
  }
  if (!commons_.policy) return;
  next_reply_checkpoint_ = length() + commons_.policy->spacing;
  checkpoints_ = {*commons_.policy,
                  can_rewind(commons_.seats.layout()),
                  {.length = length(), .start = position_, .fork = match.fork, .boundaries = boundaries_}};
}

// The state slot itself becomes the checkpoint, if it stands at the last token that has landed. The checkpoint near the
// end of the prompt serves for a reply of a few tokens.
void Sequence::leave_seat(bool stopped) {
  const bool rewinds = can_rewind(commons_.seats.layout());
  if (commons_.policy && !overflowed_ && (rewinds || stopped || position_ == sound_) &&
      sound_ > std::max(commons_.policy->spacing, last_checkpoint_ + (rewinds ? 0 : 2 * commons_.policy->spacing))) {
    PageList pages(commons_.seats.arena(), Hold::kInUse, seat_->state());
    pages.share(seat_->chunk_pages_before(sound_));
    file_checkpoint(sound_, std::move(pages), Reuse::kLikely);
  }
  checkpoints_ = {};
  import_.reset();
  exported_state_.truncate(0);
  path_.reset();
  seat_.reset();
}

// Most prompts differ at once, which shows before all that the cache already has of them is compared.
std::optional<int> Sequence::promise(const Prefix& other, int position) {
  if (other.salt != salt_ || other.top_logprobs > prompt_logprobs_) return std::nullopt;
  const std::span<const Token> mine = tokens().first(prefill_end_);
  if (position >= std::ssize(mine) || position >= std::ssize(other.tokens)) return std::nullopt;
  const int beyond = common_length(mine.subspan(position), other.tokens.subspan(position));
  if (beyond <= 1 || !std::ranges::equal(mine.first(position), other.tokens.first(position))) return std::nullopt;
  const std::optional<int> promised = checkpoints_.promise(position + beyond - 1, position_);
  return promised > position ? promised : std::nullopt;
}

bool Sequence::make_room() {
  if (fully_planned()) return true;
  seat_->move_to(position_);
  return seat_->make_room(position_, tokens_ahead());
}

Row Sequence::plan_row(int count, RowRecord& record) {
  Row row{.lane = seat_->lane(),
          .phase = prefilling() ? Phase::kPrefill : Phase::kDecode,
          .position = position_,
          .kv_pages = seat_->kv_pages(),
          .chunk_pages = seat_->chunk_pages(),
          .write_state = seat_->state()};
  if (position_ > 0) row.read_state = seat_->state();
  if (prefilling()) row.tokens = tokens().subspan(position_, count);
  started_ = true;
  position_ += count;
  if (const int end = std::min(position_, prompt_length_ - 1); prompt_logprobs_ && end > scored_) {
    score(row, std::exchange(scored_, end), end);
  }
  if (prefilling()) {
    row.following = tokens_[position_];
  } else if (position_ < final_length_) {
    row.draws = true;
    row.top_logprobs = logprobs_;
  }
  const auto scored = static_cast<int>(row.scored.size());
  record = {.phase = row.phase, .draws = row.draws, .end = position_, .scored = scored, .prompt_scores = scored};
  return row;
}

// Asks for the scores of the tokens that follow these positions.
void Sequence::score(Row& row, int first, int end) const {
  row.scored = tokens().subspan(first + 1, end - first);
  row.first_scored = first - row.position;
  row.top_scored_logprobs = prompt_logprobs_.value_or(0);
}

// Returns null if the pages are not available.
RowRecord::Checkpoint* Sequence::reserve_checkpoint(int position, RowRecord& record) {
  PageArena& arena = commons_.seats.arena();
  const int state_pages = commons_.seats.layout().state_pages;
  if (arena.available_pages() < state_pages) return nullptr;
  RowRecord::Checkpoint& checkpoint = record.checkpoints.emplace_back(RowRecord::Checkpoint{position, PageList(arena)});
  checkpoint.pages.grow_to(state_pages);
  checkpoint.pages.share(seat_->chunk_pages_before(position));
  return &checkpoint;
}

void Sequence::add_reply_checkpoint(const Row& row, RowRecord& record) {
  if (!commons_.policy || row.position < next_reply_checkpoint_ || can_rewind(commons_.seats.layout())) return;
  const RowRecord::Checkpoint* checkpoint = reserve_checkpoint(row.position, record);
  if (checkpoint == nullptr) return;
  for (size_t index = 0; index < row.read_state.size(); ++index) {
    commons_.seats.arena().queue_copy(row.read_state[index], checkpoint->pages.pages()[index]);
  }
  next_reply_checkpoint_ = row.position + kSpacingsInReplies * commons_.policy->spacing;
}

// A row that does not draw scores its last token, which shows whether its values are finite.
void Sequence::add_checkpoints(Row& row, RowRecord& record) {
  for (const int position : checkpoints_.of_row(row.position, position_)) {
    const RowRecord::Checkpoint* checkpoint = reserve_checkpoint(position, record);
    if (checkpoint == nullptr || row.write_state.empty()) continue;
    record.snapshots.push_back({position, checkpoint->pages.pages().first(row.write_state.size())});
  }
  row.snapshots = record.snapshots;
  if (record.checkpoints.empty() || row.draws) return;
  const int end = std::min(position_, length() - 1);
  score(row, row.scored.empty() ? end - 1 : row.position + row.first_scored, end);
  record.scored = static_cast<int>(row.scored.size());
}

void Sequence::grant(Row& row, const DraftWish& wish, int budget, int max_model_len) {
  if (row.phase == Phase::kDecode) add_drafts(row, wish, budget);
  if (row.draws) add_proposal(row, wish, max_model_len);
  row.kv_pages = seat_->kv_pages();
  row.chunk_pages = seat_->chunk_pages();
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

void Sequence::land(RowRecord& record, std::span<const ScoredToken> scored, std::span<const ScoredToken> drawn) {
  scores_.insert(scores_.end(), scored.begin(), scored.begin() + record.prompt_scores);
  for (const ScoredToken& token : drawn) tokens_.push_back(token.token);
  if (record.draws) position_ -= 1 + record.drafts - static_cast<int>(drawn.size());
  drafts_in_flight_ -= record.drafts;
  if (record.phase == Phase::kPrefill) checkpoints_.landed(record.end);

  overflowed_ |=
      !std::ranges::all_of(scored, &ScoredToken::finite) || !std::ranges::all_of(drawn, &ScoredToken::finite);
  if (overflowed_ || !(record.draws || !record.checkpoints.empty())) return;
  const int start = std::exchange(sound_, record.draws ? length() - 1 : std::min(record.end, length() - 1));
  for (auto& [position, pages] : record.checkpoints) {
    if (record.phase == Phase::kPrefill) {
      file_checkpoint(position, std::move(pages), Reuse::kLikely);
    } else {
      file_checkpoint(start, std::move(pages), Reuse::kPossible);
    }
  }
}

void Sequence::file_checkpoint(int position, PageList pages, Reuse reuse) {
  const CacheLayout& layout = commons_.seats.layout();
  pages.truncate(layout.state_pages + chunk_pages_before(layout, position));
  commons_.cache.add_blocks(*path_, known_prefix(), position, seat_->kv());
  commons_.cache.add_checkpoint(*path_, known_prefix(), position, std::move(pages), seat_->kv_pages(), reuse);
  if (reuse == Reuse::kLikely) last_checkpoint_ = position;
}

}  // namespace headrace
