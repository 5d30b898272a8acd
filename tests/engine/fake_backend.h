// A back end whose "model" hashes all that it reads from its pages, so that any mix-up changes the tokens.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/engine.h"

namespace headrace {

inline constexpr int kFakeVocabulary = 50;

// The model's values are not finite from the position of this token on. It is never drawn.
inline constexpr Token kOverflowingToken = kFakeVocabulary;

// What a generation gives when it runs alone, computed with no page, lane or step.
Progress baseline(const Generation& generation);

// A step runs only when it is collected, as late as a device could run it. Breaches of the contract fail the test.
class FakeBackend : public Backend {
 public:
  FakeBackend(const BackendOptions& options, int page_tokens, int state_pages, std::optional<ChunkLayout> chunks = {});

  const Capacity& capacity() const override { return capacity_; }
  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt, std::span<const Token> output) override;
  void launch(Step step) override;
  StepResult collect() override;
  HardwareLimits measure_limits() override;

  int steps_in_flight() const { return static_cast<int>(queue_.size()); }
  int64_t tokens_run() const { return tokens_run_; }

  std::function<void()> before_collect;  // May block or throw, like a device.

 private:
  struct LaneState {
    uint64_t history = 0;  // Stands for the seed and the penalties' counts.
    Token last_drawn = -1;
  };

  // A row with copies of what its spans showed.
  struct QueuedRow {
    Row row;
    std::vector<Token> tokens, scored;
    std::vector<Page> kv_pages, chunk_pages, read_state, write_state;
  };

  void check_ownership(Step step) const;
  void run(const QueuedRow& queued, StepResult& result);
  uint64_t advance(const QueuedRow& queued, int position, Token token);

  BackendOptions options_;
  Capacity capacity_;
  std::vector<std::vector<uint64_t>> pages_;
  std::vector<LaneState> lanes_;
  std::deque<std::vector<QueuedRow>> queue_;
  int64_t tokens_run_ = 0;
};

}  // namespace headrace
