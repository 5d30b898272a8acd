#include "backend/cuda/step_graphs.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/drafter/drafting.h"
#include "backend/cuda/forward.h"
#include "backend/cuda/ranks/exchange.h"

namespace headrace::cuda {
namespace {

int power_of_two_from(int count) { return static_cast<int>(std::bit_ceil<unsigned>(count)); }

}  // namespace

// Dead rows cost little, and so do dead tokens, except in the narrow kernels. Steps with drafts vary in two ways, so
// their sizes are sparser.
DecodeShape StepGraphs::padded(DecodeShape shape) const {
  const bool is_narrow = shape.tokens <= narrow::kMaxTokens;
  if (shape.tokens == shape.rows) {
    const int spacing = is_narrow ? 1 : shape.rows <= 64 ? 8 : shape.rows <= 256 ? 16 : 64;
    const int rows = std::min(round_up(shape.rows, spacing), limits_.rows);
    return {rows, rows, 1};
  }
  const int rows = power_of_two_from(shape.rows);
  const int most_tokens = std::min(rows * limits_.decode_row_tokens, max_tokens_);
  const int tokens = is_narrow ? shape.tokens : std::min(power_of_two_from(shape.tokens), most_tokens);
  const int other_rows = rows / 2;  // At the least.
  return {std::min({rows, limits_.rows, tokens}), tokens, std::min(limits_.decode_row_tokens, tokens - other_rows)};
}

ProposalShape StepGraphs::padded(ProposalShape shape) const {
  return {std::min(power_of_two_from(shape.seats), limits_.rows), shape.drafts};
}

void StepGraphs::capture() {
  for (int rows = 1; rows <= limits_.rows; ++rows) {
    capture(padded(DecodeShape{rows, rows}));
    const int most_tokens = std::min(rows * limits_.decode_row_tokens, max_tokens_);
    for (int tokens = rows + 1; tokens <= most_tokens; ++tokens) {
      const DecodeShape shape = padded(DecodeShape{rows, tokens});
      capture(shape);
      tokens = shape.tokens;
    }
    for (int drafts = 1; program_.model.drafter && drafts <= program_.model.drafter->max_drafts; ++drafts) {
      const ProposalShape shape = padded(ProposalShape{rows, drafts});
      if (proposing_.contains(shape)) continue;
      proposing_[shape] = record([&] { queue_proposals(program_, shape, stream_); });
    }
  }
}

StepGraphs::Recording StepGraphs::record(const std::function<void()>& queue) const {
  return {capture_graph(stream_, queue), program_.pass.exchange->take_traffic()};
}

void StepGraphs::capture(DecodeShape shape) {
  if (decoding_.contains(shape)) return;
  const StepShape step{.decoding = shape, .agreed = {.tokens = shape.tokens}};
  const auto of = [&](auto... parts) { return record([&] { (parts(program_, step, stream_), ...); }); };
  decoding_[shape] = {of(queue_forward), of(queue_verdict),
                      shape.tokens <= narrow::kMaxTokens ? of(queue_forward, queue_verdict) : Recording{}};
}

// One group may have the most rows and another the longest, so the graph is that of a step with both.
const StepGraphs::Graphs* StepGraphs::find(const StepShape& shape) const {
  const auto [most_tokens, rows, row_tokens, prefills] = shape.agreed;
  const int tokens = std::max(most_tokens, rows - 1 + row_tokens);
  const bool has_graph = rows > 0 && !prefills && tokens <= max_tokens_ && !decoding_.empty();
  return has_graph ? &decoding_.at(padded(DecodeShape{rows, tokens})) : nullptr;
}

void StepGraphs::replay(const Recording& recording) const {
  check(cudaGraphLaunch(recording.graph.get(), stream_));
  program_.pass.exchange->count(recording.traffic);
}

void StepGraphs::run(const StepShape& shape) const {
  if (const Graphs* graphs = find(shape); graphs != nullptr && graphs->both.graph) {
    replay(graphs->both);
    propose(shape.proposals);
  } else if (shape.rows() > 0) {
    begin(shape);
    finish(shape);
  }
}

void StepGraphs::begin(const StepShape& shape) const {
  if (const Graphs* graphs = find(shape)) return replay(graphs->forward);
  queue_forward(program_, shape, stream_);
}

void StepGraphs::finish(const StepShape& shape) const {
  if (const Graphs* graphs = find(shape)) {
    replay(graphs->verdict);
  } else {
    queue_verdict(program_, shape, stream_);
  }
  propose(shape.proposals);
}

void StepGraphs::propose(ProposalShape shape) const {
  if (shape.seats == 0) return;
  if (proposing_.empty()) return queue_proposals(program_, shape, stream_);
  replay(proposing_.at(padded(shape)));
}

}  // namespace headrace::cuda
