// Drives a back end by hand, in place of the scheduler.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/tiny_models.h"

namespace headrace::testing {

using Scores = std::vector<ScoredToken>;

// Makes the rows that advance one sequence. They point into it.
struct Sequence {
  // Runs the next `count` tokens of the prompt and scores those that follow them. After the last, it draws.
  Row prefill(int count);
  Row prefill() { return prefill(static_cast<int>(prompt.size()) - position); }
  Row decode(int drafts = 0);

  // The prompt and all that has been drawn after it.
  std::vector<Token> text() const;
  // Makes the text and `more` the prompt, so that a prefill can follow decoding.
  void extend(std::span<const Token> more);

  Lane lane{};
  std::vector<Token> prompt;
  std::vector<Page> kv_pages, chunk_pages, state;
  int position = 0;  // While drafts are in flight, the most that it can be.
  std::optional<int> top_logprobs = 3;
  Scores scores;  // Of the prompt's tokens from the second on, and then of the drawn tokens.
  std::function<bool(int position, Token token)> allows;  // If set, the rows are constrained.
  std::vector<Run> runs;
  std::map<int, std::vector<TracedDraft>> proposals;  // By the position of their anchor, if all tokens are scored.
};

// Lane i owns the i-th share of the arena, so the first and the last lane hold the first and the last page.
class Rig {
 public:
  Rig(Device device, const Model& model, BackendOptions options);

  Backend& backend() { return *backend_; }

  // Replaces the lane's sequence. `output` counts for penalties, and is run after the prompt.
  Sequence& seat(int lane, std::span<const Token> prompt, const Sampling& sampling = {},
                 std::span<const Token> output = {});
  Sequence& operator[](int lane) { return sequences_[lane]; }

  // The most tokens of a row that starts at `position`.
  int room_at(int position) const;

  // Launches a step and then, as the engine does, collects the one before it and supplies the masks.
  void submit(std::vector<Row> rows, std::optional<StepSize> agreed = {});
  // Collects the step in flight, if there is one. All results are filed under their sequences.
  StepResult drain();
  bool is_idle() const { return !in_flight_; }

  // Rows that cross the edge of an attention chunk go on in further steps, which count the most experts of any.
  StepResult run(std::vector<Row> rows);

  // Prefills the rest of the prompt and decodes, with no other row in the steps.
  Scores finish_alone(Sequence& sequence, int decode_steps = 0);

  // Prefills the rest of the prompt, and returns the scores of its tokens.
  Scores score_rest(Sequence& sequence);

  Scores all_scores() const;

 private:
  void fill_masks(const std::vector<Row>& rows, std::span<uint32_t> masks) const;

  int vocabulary_size_;
  std::unique_ptr<Backend> backend_;
  std::optional<std::vector<Row>> in_flight_;
  std::vector<Sequence> sequences_;
};

// Always draws `token`, so that runs that round differently still follow one text.
Sampling forcing(Token token);

inline void append(Scores& scores, const Scores& more) { scores.insert(scores.end(), more.begin(), more.end()); }

std::vector<Token> tokens_of(const Scores& scores);

// Every field is the same, to the bit.
::testing::AssertionResult identical(const Scores& actual, const Scores& expected);

// The mean distance between logprobs. Rounding makes nearly tied experts change places for a few tokens in a hundred,
// with errors a hundred times the usual, so for a model with experts the largest tenth is left out.
double mean_error(const Scores& actual, const Scores& expected, const Model& model);

std::optional<std::string> why_unavailable(Device device);

}  // namespace headrace::testing
