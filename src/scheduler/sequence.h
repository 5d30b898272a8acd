// One sequence's tokens, and how far the steps planned so far take it.
#pragma once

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

struct PlannedRow {
  Row row;
  std::unique_ptr<const PageList> closed_chunk;  // If the row completes a chunk. Its step must hold these pages.
};

// Planning runs ahead of results, so the counts here include rows that are still in flight, and the tokens do not.
class Sequence {
 public:
  explicit Sequence(Demand demand);

  std::span<const Token> prompt() const { return std::span(tokens_).first(prompt_length_); }
  std::span<const Token> output() const { return std::span(tokens_).subspan(prompt_length_); }
  int length() const { return static_cast<int>(tokens_.size()); }
  void append(Token token) { tokens_.push_back(token); }

  // Starts from empty caches: the prompt and any output from before a preemption are prefilled alike.
  void sit(std::shared_ptr<Seat> seat);
  void leave_seat() { seat_.reset(); }
  const std::shared_ptr<Seat>& seat() const { return seat_; }

  bool prefilling() const { return position_ < prefill_end_; }

  // Whether the last row that it can need is planned.
  bool fully_planned() const { return !prefilling() && draws_left_ == 0; }

  // Takes the pages that its next row lacks, if they are free. A prefill has had all of its pages since it sat down.
  bool make_room() { return fully_planned() || seat_->make_room(position_, 1); }

  // Plans its next row, of at most `budget` tokens. The row's spans last until the sequence next changes.
  PlannedRow plan_row(int budget);

 private:
  void plan_scores(Row& row);

  std::vector<Token> tokens_;
  int prompt_length_;
  int draws_left_;
  std::optional<int> logprobs_;
  std::optional<int> prompt_logprobs_;
  int scored_ = 0;  // The positions whose successor has been scored. Unlike the caches, it survives preemption.

  std::shared_ptr<Seat> seat_;
  int position_ = 0;
  int prefill_end_ = 0;
};

}  // namespace headrace
