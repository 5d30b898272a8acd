// One sequence's tokens, and how far the steps planned so far take it.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/step.h"
#include "core/ids.h"
#include "scheduler/seat.h"

namespace headrace {

// What the scheduler needs to know of a request.
struct Demand {
  std::vector<Token> prompt;           // Not empty.
  int max_tokens = 0;                  // With 0, the prompt runs and nothing is drawn.
  std::optional<int> logprobs;         // How many top logprobs come with each drawn token.
  std::optional<int> prompt_logprobs;  // The same, for each token of the prompt but the first.
};

// What a row that draws would like to do besides. It gets as much as the limits and the spare room allow.
struct DraftWish {
  int drafts = 0;  // Only a decoding row can have any.
  Guess guess;
  int proposes = 0;
  float min_confidence = 0;
};

struct PlannedRow {
  Row row;
  std::unique_ptr<const PageList> closed_chunk;  // If the row completes a chunk. Its step must hold these pages.
};

// Planning runs ahead of results, so the counts here include rows that are still in flight, and the tokens do not.
// Until its row lands, a draft counts as accepted, so the position is then an upper bound. That bound is kept within
// every limit.
class Sequence {
 public:
  explicit Sequence(Demand demand);

  std::span<const Token> tokens() const { return tokens_; }
  std::span<const Token> prompt() const { return std::span(tokens_).first(prompt_length_); }
  std::span<const Token> output() const { return std::span(tokens_).subspan(prompt_length_); }
  int length() const { return static_cast<int>(tokens_.size()); }
  bool complete() const { return length() == final_length_; }

  // Starts from empty caches: the prompt and any output from before a preemption are prefilled alike.
  void sit(std::shared_ptr<Seat> seat);
  void leave_seat() { seat_.reset(); }
  const std::shared_ptr<Seat>& seat() const { return seat_; }

  bool prefilling() const { return position_ < prefill_end_; }

  // Whether the rows planned so far may complete it. If drafts are rejected, it needs more after all.
  bool fully_planned() const { return !prefilling() && position_ + 1 >= final_length_; }

  // Takes the pages that its next row lacks, if they are free. A prefill has had all of its pages since it sat down.
  bool make_room() { return fully_planned() || seat_->make_room(position_, 1); }

  // Gives back the pages that it took for drafts. None of its rows may be in flight.
  void shrink() { seat_->shrink(position_, tokens_ahead()); }

  // Plans its next row, of at most `budget` tokens. The row's spans last until the sequence next changes.
  PlannedRow plan_row(int budget);

  // Adds at most `budget` drafts and a proposal to the row that was planned last, as far as pages are free.
  void grant(Row& row, const DraftWish& wish, int budget, int max_model_len);

  // Takes the run of its oldest row in flight that draws, which was planned with `drafts`.
  void land(int drafts, std::span<const ScoredToken> drawn);

 private:
  int tokens_ahead() const { return std::max(prefill_end_ - position_, 1); }
  void plan_scores(Row& row);
  void add_drafts(Row& row, const DraftWish& wish, int budget);
  void add_proposal(Row& row, const DraftWish& wish, int max_model_len);

  std::vector<Token> tokens_;
  int prompt_length_;
  int final_length_;
  std::optional<int> logprobs_;
  std::optional<int> prompt_logprobs_;
  int scored_ = 0;  // The positions whose successor has been scored. Unlike the caches, it survives preemption.

  std::shared_ptr<Seat> seat_;
  int position_ = 0;
  int drafts_in_flight_ = 0;  // The position may be less by as many.
  int prefill_end_ = 0;
};

}  // namespace headrace
