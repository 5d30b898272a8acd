// Turns the rows' results into what each sequence's client sees, and decides when and why a sequence ends.
#pragma once

#include <optional>
#include <vector>

#include "backend/sampling.h"
#include "core/ids.h"
#include "engine/engine.h"
#include "scheduler/scheduler.h"

namespace headrace {

class SequenceOutput {
 public:
  explicit SequenceOutput(std::vector<Token> stop_tokens);

  // Nothing comes of a row in the middle of the prompt, unless it fails. It takes the row's prompt logprobs.
  std::optional<Progress> take(RowResult& row) const;

 private:
  std::optional<FinishReason> accept(const ScoredToken& token, Progress& progress) const;

  std::vector<Token> stop_tokens_;  // Sorted.
};

}  // namespace headrace
