#include "engine/sequence_output.h"

#include <algorithm>
#include <utility>

namespace headrace {

SequenceOutput::SequenceOutput(std::vector<Token> stop_tokens) : stop_tokens_(std::move(stop_tokens)) {
  std::ranges::sort(stop_tokens_);
}

std::optional<Progress> SequenceOutput::take(RowResult& row) const {
  if (!row.finite) return Progress{.sequence = row.sequence, .finish = FinishReason::kNonFinite};
  if (row.drawn.empty() && !row.last) return std::nullopt;

  Progress progress{.sequence = row.sequence, .prompt = std::move(row.prompt), .cached_tokens = row.cached_tokens};
  for (const ScoredToken& token : row.drawn) {
    progress.finish = accept(token, progress);
    if (progress.finish) return progress;
  }
  if (row.last) progress.finish = FinishReason::kLength;
  return progress;
}

std::optional<FinishReason> SequenceOutput::accept(const ScoredToken& token, Progress& progress) const {
  if (!token.finite) return FinishReason::kNonFinite;
  progress.tokens.push_back(token);
  if (std::ranges::binary_search(stop_tokens_, token.token)) return FinishReason::kStop;
  return std::nullopt;
}

}  // namespace headrace
