// The data-parallel groups: a pipeline for each, all of which take every step together. Most servers have one.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/engine.h"
#include "engine/pipeline.h"

namespace headrace {

// The methods are those of Pipeline.
class Groups {
 public:
  Groups(std::vector<std::unique_ptr<Backend>> backends, const BackendOptions& options, const Speculation& speculation,
         const Scheduling& scheduling);

  // It goes to the group that holds the most of its prompt, among those that are not overloaded.
  void add(SequenceId id, Generation generation);
  void cancel(SequenceId id);
  void clear_cache();
  bool access_page(HandoverId handover, Page page, std::span<std::byte> bytes);
  void close_handover(HandoverId handover, bool is_complete);

  void launch_steps();
  std::vector<Progress> collect_step();
  std::vector<Progress> abandon();

  bool in_flight() const { return pipelines_.front()->in_flight(); }
  bool idle() const;
  bool awaits_masks() const;
  EngineStats stats() const;

  int size() const { return static_cast<int>(pipelines_.size()); }
  const Capacity& capacity() const { return backends_.front()->capacity(); }
  HardwareLimits measure_limits() { return backends_.front()->measure_limits(); }

 private:
  int choose_group(const Generation& generation) const;

  std::vector<std::unique_ptr<Backend>> backends_;
  std::vector<std::unique_ptr<Pipeline>> pipelines_;
  int lanes_;
  int last_group_ = 0;  // Of the sequence that was added last.
};

}  // namespace headrace
