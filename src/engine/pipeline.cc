#include "engine/pipeline.h"

#include <optional>
#include <utility>

namespace headrace {

Pipeline::Pipeline(Backend& backend, const BackendOptions& options)
    : backend_(backend),
      scheduler_({.lanes = options.max_num_seqs,
                  .step_tokens = options.max_num_batched_tokens,
                  .pages = backend.capacity().pages,
                  .layout = backend.capacity().layout}) {}

void Pipeline::add(SequenceId id, Generation generation) {
  open_.emplace(id, Open{.sampling = std::move(generation.sampling),
                         .output = SequenceOutput(std::move(generation.stop_tokens)),
                         .uncounted_prompt_tokens = static_cast<int>(generation.prompt.size())});
  scheduler_.add(id, {.prompt = std::move(generation.prompt),
                      .max_tokens = generation.max_tokens,
                      .logprobs = generation.logprobs,
                      .prompt_logprobs = generation.prompt_logprobs});
}

void Pipeline::cancel(SequenceId id) {
  open_.erase(id);
  scheduler_.remove(id);
}

void Pipeline::launch_steps() {
  while (scheduler_.steps_in_flight() < Backend::kMaxStepsInFlight) {
    const Plan plan = scheduler_.plan();
    if (plan.rows.empty()) return;
    for (const Admission& admission : plan.admissions) {
      backend_.bind(admission.lane, open_.at(admission.sequence).sampling, admission.prompt, admission.output);
    }
    backend_.launch(plan.rows);
  }
}

std::vector<Progress> Pipeline::collect_step() {
  const StepResult result = backend_.collect();
  ++totals_.steps;
  if (scheduler_.landing_step_only_decodes()) {
    ++totals_.decode_steps;
    totals_.decode_distinct_experts += result.distinct_experts;
  }

  std::vector<Progress> news;
  news.reserve(result.drawn.size());
  for (const RowResult& row : scheduler_.land(result)) {
    Open& open = open_.at(row.sequence);
    std::optional<Progress> progress = open.output.take(row);
    if (!progress) continue;
    totals_.prompt_tokens += std::exchange(open.uncounted_prompt_tokens, 0);
    totals_.generated_tokens += std::ssize(progress->tokens);
    if (progress->finish) cancel(row.sequence);
    news.push_back(std::move(*progress));
  }
  return news;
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
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

}  // namespace headrace
