// Drives a back end by hand, in place of the scheduler.
#pragma once

#include <gtest/gtest.h>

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
  Row decode();

  // The prompt and all that has been drawn after it.
  std::vector<Token> text() const;
  // Makes the text and `more` the prompt, so that a prefill can follow decoding.
  void extend(std::span<const Token> more);

  Lane lane{};
  std::vector<Token> prompt;
  std::vector<Page> kv_pages, chunk_pages, state;
  int position = 0;
  std::optional<int> top_logprobs = 3;
  Scores scores;  // Of the prompt's tokens from the second on, and then of the drawn tokens.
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

  // Files the result of `rows`, the oldest step in flight, under their sequences.
  StepResult collect(const std::vector<Row>& rows);
  // Rows that cross the edge of an attention chunk go on in further steps, which count the most experts of any.
  StepResult run(std::vector<Row> rows);

  // Prefills the rest of the prompt and decodes, with no other row in the steps.
  Scores finish_alone(Sequence& sequence, int decode_steps = 0);

  Scores all_scores() const;

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<Sequence> sequences_;
};

// Always draws `token`, so that runs that round differently still follow one text.
Sampling forcing(Token token);

std::vector<Token> tokens_of(const Scores& scores);

// Every field is the same, to the bit.
::testing::AssertionResult identical(const Scores& actual, const Scores& expected);

// The mean distance between logprobs. Rounding makes nearly tied experts change places for a few tokens in a hundred,
// with errors a hundred times the usual, so for a model with experts the largest tenth is left out.
double mean_error(const Scores& actual, const Scores& expected, const Model& model);

std::optional<std::string> why_unavailable(Device device);

}  // namespace headrace::testing
