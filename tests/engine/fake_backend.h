// A back end whose "model" hashes all that it reads from its pages, so that any mix-up changes the tokens.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/engine.h"

namespace headrace {

inline constexpr int kFakeVocabulary = 50;

// The model's values are not finite from the position of this token on. It is never drawn.
inline constexpr Token kOverflowingToken = kFakeVocabulary;

// How many positions the fake drafter writes when it proposes. Two in three of its drafts are right.
inline constexpr int kFakeReach = 3;

// Allows about half of the vocabulary, by a hash of the output so far.
class FakeConstraint : public Constraint {
 public:
  struct Rule {
    int restricted = 0;            // How many tokens it restricts.
    std::optional<int> throws_at;  // When it is to move past this many.
    std::function<void()> before_masks;
  };

  explicit FakeConstraint(const Rule& rule) : rule(rule) {}

  bool restricts() const override { return count_ < rule.restricted; }
  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) override;
  void advance(Token token) override;

  const Rule rule;

 private:
  uint64_t hash_ = 0;
  int count_ = 0;
};

// What a generation gives when it runs alone, computed with no page, lane or step.
Progress baseline(const Generation& generation);

// A step runs only when it is collected, as late as a device could run it. Breaches of the contract fail the test.
// A page counts as one byte of `spill_bytes`.
class FakeBackend : public Backend {
 public:
  FakeBackend(const BackendOptions& options, int page_tokens, int state_pages, std::optional<ChunkLayout> chunks = {});

  const Capacity& capacity() const override { return capacity_; }
  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt, std::span<const Token> output) override;
  void launch(Step step, const StepSize& agreed) override;
  void constrain(const std::function<void(std::span<uint32_t>)>& fill) override;
  void copy_pages(std::span<const PageCopy> copies) override;
  void read_page(Page page, std::span<std::byte> bytes) override;
  void write_page(Page page, std::span<const std::byte> bytes) override;
  StepResult collect() override;
  HardwareLimits measure_limits() override;

  int steps_in_flight() const { return static_cast<int>(queue_.size()); }
  int64_t tokens_run() const { return tokens_run_; }
  int constrained_steps() const { return constrained_steps_; }

  std::function<void()> before_collect;  // May block or throw, like a device.

 private:
  struct LaneState {
    uint64_t history = 0;  // Stands for the seed and the penalties' counts.
    std::vector<Token> stop_tokens;
    int position = 0;
    Token last_drawn = -1;
    bool stopped = false;
    Drafts proposal;
  };

  // A row with copies of what its spans showed.
  struct QueuedRow {
    Row row;
    std::vector<Token> tokens, scored;
    std::vector<Page> kv_pages, chunk_pages, read_state, write_state;
    std::map<int, std::vector<Page>> snapshots;
    std::vector<uint32_t> masks;
  };

  struct QueuedStep {
    std::vector<PageCopy> copies;  // They come before the rows.
    std::vector<QueuedRow> rows;
  };

  void check_ownership(Step step) const;
  std::vector<Page> written_by(const Row& row) const;
  void check_limits(const Row& row) const;
  void apply(std::span<const PageCopy> copies);
  std::span<std::byte> settled_bytes(Page page);
  void run(const QueuedRow& queued, StepResult& result);
  uint64_t prefill(const QueuedRow& queued, StepResult& result);
  void draw_run(const QueuedRow& queued, uint64_t context, const Drafts& drafts, Run& run, StepResult& result);
  uint64_t& kv(const QueuedRow& queued, int position);
  void tell_drafter(const QueuedRow& queued, int position, Token following);
  uint64_t advance(const QueuedRow& queued, int position, Token token);

  BackendOptions options_;
  Capacity capacity_;
  std::vector<std::vector<uint64_t>> pages_;
  std::vector<LaneState> lanes_;
  std::deque<QueuedStep> queue_;
  std::vector<PageCopy> copies_;  // For the next step.
  bool awaits_masks_ = false;
  int constrained_steps_ = 0;
  int64_t tokens_run_ = 0;
};

inline std::vector<std::unique_ptr<Backend>> lone_group(std::unique_ptr<Backend> backend) {
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(std::move(backend));
  return backends;
}

}  // namespace headrace
