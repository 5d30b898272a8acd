#include "engine/groups.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "engine/speculator.h"

namespace headrace {
namespace {

// Every group waits for the one with the most rows, so a prefix is worth only a modest lead in sequences.
constexpr int kTolerableLead = 4;

bool is_overloaded(int sequences, int fewest, int lanes) {
  return sequences > fewest && (sequences >= lanes || sequences > fewest + std::max(kTolerableLead, fewest / 2));
}

void add_each(auto& sums, const auto& counts) { std::ranges::transform(sums, counts, sums.begin(), std::plus()); }

void add_group(EngineStats& sum, const EngineStats& group) {
  using Stats = EngineStats;
  for (const auto gauge :
       {&Stats::running, &Stats::waiting, &Stats::pages_in_use, &Stats::cached_pages, &Stats::spilled_pages}) {
    sum.*gauge += group.*gauge;
  }
  for (const auto counter : {&Stats::prompt_tokens, &Stats::cache_queries, &Stats::cache_hits, &Stats::imported_tokens,
                             &Stats::generated_tokens, &Stats::preemptions}) {
    sum.*counter += group.*counter;
  }
  for (const auto counter : {&DraftStats::rounds, &DraftStats::verified, &DraftStats::accepted}) {
    sum.drafts.*counter += group.drafts.*counter;
  }
  add_each(sum.drafts.accepted_at, group.drafts.accepted_at);
  add_each(sum.step_sizes.counts, group.step_sizes.counts);
  sum.step_sizes.tokens += group.step_sizes.tokens;
}

std::vector<Progress> from_all(const std::vector<std::unique_ptr<Pipeline>>& pipelines,
                               std::vector<Progress> (Pipeline::*ask)()) {
  std::vector<Progress> news = std::invoke(ask, pipelines.front());
  for (const auto& pipeline : pipelines | std::views::drop(1)) {
    std::ranges::move(std::invoke(ask, pipeline), std::back_inserter(news));
  }
  return news;
}

}  // namespace

Groups::Groups(std::vector<std::unique_ptr<Backend>> backends, const BackendOptions& options,
               const Speculation& speculation, const Scheduling& scheduling)
    : backends_(std::move(backends)), lanes_(options.max_num_seqs) {
  for (const auto& backend : backends_) {
    pipelines_.push_back(std::make_unique<Pipeline>(
        *backend, options, speculation.max_drafts > 0 ? std::make_unique<Speculator>(speculation) : nullptr,
        scheduling.prefix_caching ? std::optional(CachePolicy{}) : std::nullopt, scheduling.doubling_context));
  }
}

void Groups::add(SequenceId id, Generation generation) {
  if (size() > 1 && !generation.is_further_choice) {
    last_group_ = generation.group ? *generation.group : choose_group(generation);
  }
  pipelines_.at(last_group_)->add(id, std::move(generation));
}

// Among equals, the emptiest arena wins, so that all of the caches fill.
int Groups::choose_group(const Generation& generation) const {
  const int fewest = std::ranges::min(pipelines_ | std::views::transform(&Pipeline::sequences));
  std::vector<std::tuple<int, int, int, int>> candidates;
  for (int group = 0; group < size(); ++group) {
    const Pipeline& pipeline = *pipelines_[group];
    if (is_overloaded(pipeline.sequences(), fewest, lanes_)) continue;
    candidates.emplace_back(-pipeline.cached_prefix(generation), pipeline.sequences(), pipeline.held_pages(), group);
  }
  return std::get<3>(std::ranges::min(candidates));
}

void Groups::cancel(SequenceId id) {
  for (const auto& pipeline : pipelines_) pipeline->cancel(id);
}

void Groups::clear_cache() {
  for (const auto& pipeline : pipelines_) pipeline->clear_cache();
}

bool Groups::access_page(HandoverId handover, Page page, std::span<std::byte> bytes) {
  return std::ranges::any_of(pipelines_,
                             [&](const auto& pipeline) { return pipeline->access_page(handover, page, bytes); });
}

void Groups::close_handover(HandoverId handover, bool is_complete) {
  for (const auto& pipeline : pipelines_) pipeline->close_handover(handover, is_complete);
}

void Groups::launch_steps() { launch_together(pipelines_); }

std::vector<Progress> Groups::collect_step() { return from_all(pipelines_, &Pipeline::collect_step); }

std::vector<Progress> Groups::abandon() { return from_all(pipelines_, &Pipeline::abandon); }

bool Groups::idle() const { return std::ranges::all_of(pipelines_, &Pipeline::idle); }

bool Groups::awaits_masks() const { return std::ranges::any_of(pipelines_, &Pipeline::awaits_masks); }

EngineStats Groups::stats() const {
  EngineStats sum = pipelines_.front()->stats();
  for (const auto& pipeline : pipelines_ | std::views::drop(1)) add_group(sum, pipeline->stats());
  return sum;
}

}  // namespace headrace
