// Keeps a back end fed: the next step is planned and queued while the present one runs. It has no thread of its own.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/draft_policy.h"
#include "engine/engine.h"
#include "engine/masker.h"
#include "engine/sequence_output.h"
#include "scheduler/scheduler.h"

namespace headrace {

class Pipeline {
 public:
  // Without a policy there are no drafts, and without `caching` no prefix cache.
  Pipeline(Backend& backend, const BackendOptions& options, std::unique_ptr<DraftPolicy> policy = nullptr,
           std::optional<CachePolicy> caching = CachePolicy{}, int doubling_context = 0);

  // Ids ascend.
  void add(SequenceId id, Generation generation);
  void cancel(SequenceId id) { close(id, false); }
  void clear_cache() { scheduler_.clear_cache(); }

  // Returns false if the handover is not open. No step may be in flight.
  bool access_page(HandoverId handover, Page page, std::span<std::byte> bytes);
  void close_handover(HandoverId handover, bool is_complete) { scheduler_.close(handover, is_complete); }

  // Plans the next step, which may have no rows. One that has any must be launched before all else.
  StepSize plan_step();
  void launch_step(const StepSize& agreed);

  // Waits for the oldest step in flight.
  std::vector<Progress> collect_step();

  // Ends every sequence with kFailed, without a call to the back end.
  std::vector<Progress> abandon();

  bool in_flight() const { return !flight_.empty(); }
  bool awaits_masks() const { return masker_.works_ahead(); }
  bool has_room() const { return std::ssize(flight_) < Backend::kMaxStepsInFlight; }
  bool idle() const { return scheduler_.idle() && !in_flight(); }
  int sequences() const { return static_cast<int>(open_.size()); }
  int held_pages() const { return scheduler_.used_pages() + scheduler_.cached_pages(); }
  int cached_prefix(const Generation& generation) const {
    return scheduler_.cached_prefix(generation.cache_salt, generation.prompt);
  }
  EngineStats stats() const;

 private:
  struct Open {
    Sampling sampling;
    SequenceOutput output;
    int uncounted_prompt_tokens;  // A prompt counts once, when it has run, however often it is recomputed.
    std::optional<std::chrono::steady_clock::time_point> admission = {};
    HandoverListener on_export, on_import;
  };

  struct Launched {
    bool has_rows;
    bool only_decodes;  // In every group.
  };

  std::optional<Progress> take(RowResult& row);
  bool stops_lane(const RowResult& row) const;
  void close(SequenceId id, bool stopped);
  void queue_copies();
  void announce_handovers();

  Backend& backend_;
  bool caches_;
  Scheduler scheduler_;
  std::unique_ptr<DraftPolicy> policy_;
  Masker masker_;
  std::map<SequenceId, Open> open_;
  Plan plan_;
  std::deque<Launched> flight_;  // The scheduler knows only of those that have rows.
  EngineStats totals_;
};

// Queues steps until the back ends have as many as they take, or nothing more can be planned. `pipelines` points to
// that of each group. One that has nothing to run takes an empty step.
void launch_together(const auto& pipelines) {
  while (pipelines.front()->has_room()) {
    StepSize agreed;
    for (const auto& pipeline : pipelines) agreed.cover(pipeline->plan_step());
    if (agreed.tokens == 0) return;
    for (const auto& pipeline : pipelines) pipeline->launch_step(agreed);
  }
}

}  // namespace headrace
