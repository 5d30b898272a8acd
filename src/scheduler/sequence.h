// One sequence's tokens, and how far the steps planned so far take it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/step.h"
#include "core/ids.h"
#include "scheduler/checkpoint_plan.h"
#include "scheduler/handover.h"
#include "scheduler/prefix_cache.h"
#include "scheduler/seat.h"

namespace headrace {

// What the scheduler needs to know of a request.
struct Demand {
  std::vector<Token> prompt;           // Not empty.
  int max_tokens = 0;                  // With 0, the prompt runs and nothing is drawn.
  std::optional<int> logprobs;         // How many top logprobs come with each drawn token.
  std::optional<int> prompt_logprobs;  // The same, for each token of the prompt but the first.
  int64_t priority = 0;                // Lower is served first.
  std::string cache_salt;
  std::vector<int> boundaries;  // Between the prompt's messages, ascending.
  bool exports = false;  // See handover.h. Either needs two tokens of prompt, one to draw, and no prompt logprobs.
  bool imports = false;
};

// What a row that draws would like to do besides. It gets as much as the limits and the spare room allow.
struct DraftWish {
  int drafts = 0;  // Only a decoding row can have any.
  Guess guess;
  int proposes = 0;
  float min_confidence = 0;
};

// All that sequences share. It must outlive them.
struct Commons {
  SeatPool& seats;
  PrefixCache& cache;
  std::optional<CachePolicy> policy;  // Without it, nothing is cached.
};

// What a sequence needs to know of a row when it lands.
struct RowRecord {
  struct Checkpoint {
    int position;    // For a decoding row, the most that it can be.
    PageList pages;  // Its state, and the chunk pages.
  };

  Phase phase = Phase::kPrefill;
  bool draws = false;
  int drafts = 0;
  int end = 0;            // Of a prefill row.
  int scored = 0;         // Its scored tokens,
  int prompt_scores = 0;  // of which the first are prompt logprobs.
  std::vector<Checkpoint> checkpoints;
  std::vector<Snapshot> snapshots;  // For the row to point to.
  std::optional<Caches> exported;
};

// Planning runs ahead of results, so the counts here include rows that are still in flight, and the tokens do not.
// Until its row lands, a draft counts as accepted, so the position is then an upper bound. That bound is kept within
// every limit.
//
// Only what has landed goes into the prefix cache, and only if finite logits have come of it.
class Sequence {
 public:
  Sequence(Demand demand, const Commons& commons);

  std::span<const Token> tokens() const { return tokens_; }
  std::span<const Token> prompt() const { return std::span(tokens_).first(prompt_length_); }
  std::span<const Token> output() const { return std::span(tokens_).subspan(prompt_length_); }
  int length() const { return static_cast<int>(tokens_.size()); }
  bool complete() const { return length() == final_length_; }
  bool started() const { return started_; }
  int cached_tokens() const { return cached_tokens_; }      // Of its prompt, when it started.
  int imported_tokens() const { return imported_tokens_; }  // Of those.

  // What to look for in the cache.
  Prefix wanted_prefix() const;

  // Goes on from a match. The rest of the prompt and any output from before a preemption are prefilled alike.
  void sit(SequenceId id, const Match& match);
  const std::shared_ptr<Seat>& seat() const { return seat_; }

  // Leaves what it can to the cache. If its lane has `stopped`, the rows in flight change nothing.
  void leave_seat(bool stopped);

  // Names a checkpoint that it is going to leave, from which another sequence could go on beyond `position`.
  std::optional<int> promise(const Prefix& other, int position);
  bool owes(int checkpoint) const { return checkpoints_.includes(checkpoint); }
  bool owes_any() const { return !checkpoints_.empty(); }

  int position() const { return position_; }
  int unread() const { return std::max(prefill_end_ - position_, 0); }
  bool prefilling() const { return position_ < prefill_end_; }

  // Whether the rows planned so far may complete it. If drafts are rejected, it needs more after all.
  bool fully_planned() const { return !prefilling() && position_ + 1 >= final_length_; }

  // Takes the pages that it lacks for its next row, or for the rest of a prefill, if they are available.
  bool make_room();

  // Gives back the pages that it took for drafts. None of its rows may be in flight.
  void shrink() { seat_->shrink(position_, tokens_ahead()); }

  // Plans its next row, of `count` tokens. The row's spans last until the sequence next changes.
  Row plan_row(int count, RowRecord& record);

  // Adds checkpoints to the row that was planned last, as far as pages are available.
  void add_checkpoints(Row& row, RowRecord& record);

  // Now and then copies the state from before a decoding row, likewise. A client may send a reply back cut short, or
  // spelled in other tokens from some place on.
  void add_reply_checkpoint(const Row& row, RowRecord& record);

  // Adds at most `budget` drafts and a proposal to that row, likewise.
  void grant(Row& row, const DraftWish& wish, int budget, int max_model_len);

  // Takes the results of its oldest row in flight.
  void land(RowRecord& record, std::span<const ScoredToken> scored, std::span<const ScoredToken> drawn);

  // The prompt logprobs that have landed. It keeps none.
  std::vector<ScoredToken> take_scores() { return std::exchange(scores_, {}); }

  // In handover.cc.
  int handover_position() const { return prompt_length_ - 1; }
  int pages_to_sit() const;
  const std::optional<Handover>& import() const { return import_; }  // While it has one, it gets no row.
  void end_import(bool is_complete);
  void add_export(Row& row, RowRecord& record);  // After the row's checkpoints.

 private:
  int tokens_ahead() const { return std::max(unread(), 1); }
  Prefix known_prefix() const { return {salt_, tokens_, prompt_logprobs_, scores_}; }
  void score(Row& row, int first, int end) const;
  void add_drafts(Row& row, const DraftWish& wish, int budget);
  void add_proposal(Row& row, const DraftWish& wish, int max_model_len);
  RowRecord::Checkpoint* reserve_checkpoint(int position, RowRecord& record);
  void file_checkpoint(int position, PageList pages, Reuse reuse);
  void start_import(SequenceId id, Caches& caches, int cached_position);

  const Commons& commons_;
  std::vector<Token> tokens_;
  int prompt_length_;
  int final_length_;
  std::optional<int> logprobs_;
  std::optional<int> prompt_logprobs_;
  std::string salt_;
  std::vector<int> boundaries_;
  int scored_ = 0;  // The positions whose successor has been scored. Unlike the caches, it survives preemption.
  std::vector<ScoredToken> scores_;
  bool started_ = false;
  int cached_tokens_ = 0;
  int imported_tokens_ = 0;

  std::shared_ptr<Seat> seat_;
  int position_ = 0;
  int drafts_in_flight_ = 0;  // The position may be less by as many.
  int prefill_end_ = 0;

  std::optional<PrefixPath> path_;
  CheckpointPlan checkpoints_;
  int last_checkpoint_ = 0;  // Of those whose reuse is likely.
  int next_reply_checkpoint_ = 0;
  int sound_ = 0;  // The positions that are known to be finite.
  bool overflowed_ = false;

  bool exports_;
  bool imports_;
  PageList exported_state_;  // Taken with the seat, so that an export never finds the arena full.
  std::optional<Handover> import_;
  int seatings_ = 0;
};

}  // namespace headrace
