#pragma once

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/fake_backend.h"
#include "engine/pipeline.h"
#include "engine/scripted_policy.h"
#include "engine/transcripts.h"

namespace headrace {

struct Pool {
  int lanes = 4;
  int step_tokens = 16;
  int pages = 64;
  int page_tokens = 4;
  int state_pages = 2;
  std::optional<ChunkLayout> chunks;
  int spill_pages = 0;
  std::optional<CachePolicy> caching;
  int doubling_context = 0;
};

// A pipeline over the fake back end, stepped by hand. Between calls of step(), the look-ahead step is in flight.
class Rig {
 public:
  explicit Rig(const Pool& pool, std::optional<Script> script = {})
      : options_{.max_num_seqs = pool.lanes,
                 .max_num_batched_tokens = pool.step_tokens,
                 .pages = pool.pages,
                 .spill_bytes = pool.spill_pages,
                 .max_drafts = kMaxDrafts},
        backend_(options_, pool.page_tokens, pool.state_pages, pool.chunks),
        pipeline_(backend_, options_, script ? std::make_unique<ScriptedPolicy>(*script, generations_) : nullptr,
                  pool.caching, pool.doubling_context) {}

  SequenceId add(const Generation& generation) {
    const SequenceId id{generations_.size()};
    generations_.push_back(generation);
    pipeline_.add(id, generation);
    return id;
  }

  void cancel(SequenceId id) {
    cancelled_.emplace(id, reply(id).tokens.size());
    pipeline_.cancel(id);
  }

  void clear_cache() { pipeline_.clear_cache(); }

  void step() {
    do {
      launch_together(std::array{&pipeline_});
    } while (!pipeline_.in_flight() && pipeline_.awaits_masks());
    if (pipeline_.idle()) return;
    ASSERT_TRUE(pipeline_.in_flight()) << "work is left waiting";
    transcripts_.record(pipeline_.collect_step());
  }

  // Unlike step(), it allows for sequences that wait for a handover.
  void step_if_possible() {
    launch_together(std::array{&pipeline_});
    if (pipeline_.in_flight()) transcripts_.record(pipeline_.collect_step());
  }

  bool access_page(HandoverId handover, Page page, std::span<std::byte> bytes) {
    while (pipeline_.in_flight()) transcripts_.record(pipeline_.collect_step());
    return pipeline_.access_page(handover, page, bytes);
  }

  void close(HandoverId handover, bool is_complete) { pipeline_.close_handover(handover, is_complete); }
  bool idle() const { return pipeline_.idle(); }

  // Runs to the end. Each reply must equal its baseline, or stop where it was cancelled or failed, and nothing may be
  // held.
  void finish() {
    for (int steps = 0; !pipeline_.idle(); ++steps) {
      ASSERT_LT(steps, 20'000) << "no progress";
      ASSERT_NO_FATAL_FAILURE(step());
    }
    EXPECT_EQ(stats().pages_in_use, 0);
    for (; checked_ < generations_.size(); ++checked_) {
      const size_t index = checked_;
      const SequenceId id{index};
      if (cancelled_.contains(id)) {
        EXPECT_EQ(reply(id).tokens.size(), cancelled_.at(id));
        transcripts_.expect_start_of_baseline(id, generations_[index]);
      } else if (reply(id).finish == FinishReason::kConstraintFailed) {
        EXPECT_TRUE(dynamic_cast<FakeConstraint&>(*generations_[index].constraint).rule.throws_at);
        transcripts_.expect_start_of_baseline(id, generations_[index]);
      } else {
        transcripts_.expect_baseline(id, generations_[index]);
      }
    }
  }

  Progress reply(SequenceId id) const { return transcripts_.reply(id); }
  EngineStats stats() const { return pipeline_.stats(); }
  const FakeBackend& backend() const { return backend_; }

 private:
  BackendOptions options_;
  FakeBackend backend_;
  std::vector<Generation> generations_;
  Pipeline pipeline_;
  Transcripts transcripts_;
  std::map<SequenceId, size_t> cancelled_;  // With the number of tokens seen by then.
  size_t checked_ = 0;
};

}  // namespace headrace
