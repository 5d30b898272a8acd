// Keeps a back end fed: the next step is planned and queued while the present one runs. It has no thread of its own.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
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

  // Queues steps until the back end has as many as it takes, or nothing more can be planned.
  void launch_steps();

  // Waits for the oldest step in flight.
  std::vector<Progress> collect_step();

  // Ends every sequence with kFailed, without a call to the back end.
  std::vector<Progress> abandon();

  bool in_flight() const { return scheduler_.steps_in_flight() > 0; }
  bool idle() const { return scheduler_.idle(); }
  EngineStats stats() const;

 private:
  struct Open {
    Sampling sampling;
    SequenceOutput output;
    int uncounted_prompt_tokens;  // A prompt counts once, when it has run, however often it is recomputed.
    std::optional<std::chrono::steady_clock::time_point> admission = {};
  };

  void launch(Plan& plan);
  std::optional<Progress> take(RowResult& row);
  bool stops_lane(const RowResult& row) const;
  void close(SequenceId id, bool stopped);

  Backend& backend_;
  bool caches_;
  Scheduler scheduler_;
  std::unique_ptr<DraftPolicy> policy_;
  Masker masker_;
  std::map<SequenceId, Open> open_;
  EngineStats totals_;
};

}  // namespace headrace
