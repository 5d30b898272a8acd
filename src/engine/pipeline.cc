#include "engine/pipeline.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

namespace headrace {
namespace {

void count_drafts(const Run& run, DraftStats& stats) {
  if (run.verified == 0) return;
  ++stats.rounds;
  stats.verified += run.verified;
  stats.accepted += run.count - 1;
  for (int place = 0; place < run.count - 1; ++place) ++stats.accepted_at[place];
}

}  // namespace

Pipeline::Pipeline(Backend& backend, const BackendOptions& options, std::unique_ptr<DraftPolicy> policy,
                   std::optional<CachePolicy> caching, int doubling_context)
    : backend_(backend),
      caches_(caching.has_value()),
      scheduler_({.lanes = options.max_num_seqs,
                  .step_tokens = options.max_num_batched_tokens,
                  .pages = backend.capacity().pages,
                  .layout = backend.capacity().layout,
                  .max_model_len = backend.capacity().max_model_len,
                  .spill_pages = backend.capacity().spill_pages,
                  .caching = caching,
                  .doubling_context = doubling_context}),
      policy_(std::move(policy)) {}

void Pipeline::add(SequenceId id, Generation generation) {
  // A lane that runs past a stop token wastes a step, and no more: the output ends there in any case.
  const auto lane_stops = generation.stop_tokens | std::views::take(kMaxStopTokens);
  generation.sampling.stop_tokens.assign(lane_stops.begin(), lane_stops.end());
  if (generation.constraint)
    masker_.add(id, std::move(generation.constraint), static_cast<int>(generation.prompt.size()));
  const Open& open = open_
                         .emplace(id, Open{.sampling = std::move(generation.sampling),
                                           .output = SequenceOutput(std::move(generation.stop_tokens)),
                                           .uncounted_prompt_tokens = static_cast<int>(generation.prompt.size()),
                                           .on_export = std::move(generation.on_export),
                                           .on_import = std::move(generation.on_import)})
                         .first->second;
  scheduler_.add(id, {.prompt = std::move(generation.prompt),
                      .max_tokens = generation.max_tokens,
                      .logprobs = generation.logprobs,
                      .prompt_logprobs = generation.prompt_logprobs,
                      .priority = generation.priority,
                      .cache_salt = std::move(generation.cache_salt),
                      .boundaries = std::move(generation.boundaries),
                      .exports = open.on_export != nullptr,
                      .imports = open.on_import != nullptr});
}

void Pipeline::close(SequenceId id, bool stopped) {
  open_.erase(id);
  scheduler_.remove(id, stopped);
  masker_.remove(id);
  if (policy_) policy_->remove(id);
}

StepSize Pipeline::plan_step() {
  plan_ = scheduler_.plan(masker_.absentees(!in_flight()));
  for (const Admission& admission : plan_.admissions) {
    backend_.bind(admission.lane, open_.at(admission.sequence).sampling, admission.prompt, admission.output);
  }
  announce_handovers();
  if (plan_.rows.empty()) return {};
  for (size_t index = 0; index < plan_.rows.size(); ++index) {
    if (plan_.rows[index].phase == Phase::kDecode) continue;
    Open& open = open_.at(plan_.sequences[index]);
    if (!open.admission) open.admission = std::chrono::steady_clock::now();
    open.on_import = nullptr;
  }
  if (policy_) {
    std::vector<DraftWish> wishes = policy_->wish(plan_, scheduler_);
    masker_.limit_drafts(plan_, wishes);
    scheduler_.add_drafts(plan_, wishes);
    policy_->launched(plan_);
  }
  masker_.mark_rows(plan_);
  queue_copies();
  return StepSize::of(plan_.rows);
}

void Pipeline::queue_copies() {
  if (const std::vector<PageCopy> copies = scheduler_.take_copies(); !copies.empty()) backend_.copy_pages(copies);
}

void Pipeline::announce_handovers() {
  for (Handover& handover : scheduler_.take_handovers()) {
    const Open& open = open_.at(handover.id.sequence);
    const HandoverListener& listener = handover.id.is_export() ? open.on_export : open.on_import;
    listener(std::move(handover));
  }
}

bool Pipeline::access_page(HandoverId handover, Page page, std::span<std::byte> bytes) {
  if (!scheduler_.is_open(handover)) return false;
  queue_copies();  // One may yet have to save what the page held for the prefix cache.
  handover.is_export() ? backend_.read_page(page, bytes) : backend_.write_page(page, bytes);
  return true;
}

void Pipeline::launch_step(const StepSize& agreed) {
  backend_.launch(plan_.rows, agreed);
  const int tokens = StepSize::of(plan_.rows).tokens;
  flight_.push_back({.has_rows = tokens > 0, .only_decodes = !agreed.prefills});
  if (tokens > 0) totals_.step_sizes.add(tokens);
  if (scheduler_.steps_in_flight() == 1) masker_.fill_masks(backend_);
}

std::vector<Progress> Pipeline::collect_step() {
  const StepResult result = backend_.collect();
  const Launched launched = flight_.front();
  flight_.pop_front();
  ++totals_.steps;
  if (launched.only_decodes) {
    ++totals_.decode_steps;
    totals_.decode_distinct_experts += result.distinct_experts;
    totals_.decode_traffic.collectives += result.traffic.collectives;
    totals_.decode_traffic.bytes += result.traffic.bytes;
  }
  if (!launched.has_rows) return {};

  std::vector<RowResult> rows = scheduler_.land(result);
  announce_handovers();
  if (policy_) policy_->landed(rows);
  std::vector<Progress> news;
  news.reserve(rows.size());
  for (RowResult& row : rows) {
    std::optional<Progress> progress = take(row);
    if (!progress) continue;
    if (progress->finish) close(row.sequence, stops_lane(row));
    news.push_back(std::move(*progress));
  }
  masker_.fill_masks(backend_);
  return news;
}

bool Pipeline::stops_lane(const RowResult& row) const {
  const std::vector<Token>& stop_tokens = open_.at(row.sequence).sampling.stop_tokens;
  return !row.drawn.empty() && std::ranges::contains(stop_tokens, row.drawn.back().token);
}

std::optional<Progress> Pipeline::take(RowResult& row) {
  if (!masker_.follow(row)) return Progress{.sequence = row.sequence, .finish = FinishReason::kConstraintFailed};
  Open& open = open_.at(row.sequence);
  std::optional<Progress> progress = open.output.take(row);
  if (!progress) return std::nullopt;
  progress->admission = *open.admission;
  if (const int prompt_tokens = std::exchange(open.uncounted_prompt_tokens, 0); prompt_tokens > 0) {
    totals_.prompt_tokens += prompt_tokens;
    totals_.cache_queries += caches_ ? prompt_tokens : 0;
    totals_.cache_hits += row.cached_tokens - row.imported_tokens;
    totals_.imported_tokens += row.imported_tokens;
  }
  totals_.generated_tokens += std::ssize(progress->tokens);
  count_drafts(row.run, totals_.drafts);
  return progress;
}

std::vector<Progress> Pipeline::abandon() {
  std::vector<Progress> news;
  while (!open_.empty()) {
    news.push_back({.sequence = open_.begin()->first, .finish = FinishReason::kFailed});
    cancel(news.back().sequence);
  }
  return news;
}

EngineStats Pipeline::stats() const {
  EngineStats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.pages_in_use = scheduler_.used_pages();
  stats.cached_pages = scheduler_.cached_pages();
  stats.spilled_pages = scheduler_.spilled_pages();
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

}  // namespace headrace
