// Turns token prompts into streams of tokens: the scheduler and a back end, driven by a thread of their own.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/sampling.h"
#include "blocks/model.h"
#include "core/constraint.h"
#include "core/ids.h"
#include "engine/speculation.h"
#include "scheduler/handover.h"

namespace headrace {

// Gets a handover that has opened, and must see to it that it is closed. It runs on the engine's thread, and must not
// block. The engine lets go of it as soon as no further handover can come.
using HandoverListener = std::function<void(Handover)>;

// Reads pages of an export, or writes pages of an import.
struct PageAccess {
  HandoverId handover;
  std::vector<Page> pages;       // Not empty.
  std::vector<std::byte> bytes;  // An equal part for each page, as Backend::read_page takes it.
  // Gets the bytes, unless the handover was not open. It runs on the engine's thread, or never if the engine stops.
  std::function<void(std::optional<std::vector<std::byte>>)> done;
};

// One sequence to generate. It has been validated: its tokens are in the vocabulary, its settings are in range, its
// prompt is not empty, and the prompt and `max_tokens` together fit `max_model_len`.
struct Generation {
  std::vector<Token> prompt;
  int max_tokens = 16;             // With 0, the prompt is only scored.
  std::vector<Token> stop_tokens;  // The end tokens too, unless they are to be ignored.
  Sampling sampling;
  std::optional<int> logprobs;             // How many top logprobs come with each drawn token.
  std::optional<int> prompt_logprobs;      // The same, for each token of the prompt but the first.
  std::shared_ptr<Constraint> constraint;  // May be null. No other sequence has the same one.
  int64_t priority = 0;                    // Lower is served first.
  std::string cache_salt;                  // Only sequences with the same salt share cached prefixes.
  std::vector<int> boundaries;             // Where the prompt's messages meet, ascending. Later prompts branch there.
  std::optional<int> group;                // The data-parallel group to run it, in place of the engine's choice.
  bool is_further_choice = false;          // It runs in the group of the sequence that was submitted just before it.

  // Either may be empty. They need two tokens of prompt, one to draw, and no prompt logprobs.
  HandoverListener on_export;  // Before the first Progress.
  HandoverListener on_import;  // The sequence waits for it in its seat.
};

enum class FinishReason : uint8_t {
  kStop,              // The last token is a stop token.
  kLength,            // `max_tokens` were drawn.
  kNonFinite,         // The model's values overflowed for this sequence.
  kConstraintFailed,  // Its constraint threw.
  kFailed,            // The device failed, or the engine is stopping.
};

// What one step added to one sequence.
struct Progress {
  SequenceId sequence{};
  std::vector<ScoredToken> prompt;  // All prompt logprobs at once, in the sequence's first Progress.
  std::vector<ScoredToken> tokens;
  std::optional<FinishReason> finish;  // If set, no more follows.
  int cached_tokens = 0;               // Of the prompt, from the prefix cache or an import. The same every time.
  std::chrono::steady_clock::time_point admission = {};  // When its first step was launched.
};

struct DraftStats {
  int64_t rounds = 0;  // Rows that verified a draft.
  int64_t verified = 0;
  int64_t accepted = 0;
  std::array<int64_t, kMaxDrafts> accepted_at = {};  // By a draft's place in its row.
};

// How many steps had 1 token, up to 2, up to 4, and so on. The last class has no bound.
struct StepSizes {
  static constexpr int kClasses = 16;

  void add(unsigned step_tokens) {
    ++counts[std::min<int>(std::bit_width(step_tokens - 1), kClasses - 1)];
    tokens += step_tokens;
  }

  std::array<int64_t, kClasses> counts = {};
  int64_t tokens = 0;
};

// Summed over the groups, but for the steps, the decoding steps and their sums, which are the first group's.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  int pages_in_use = 0;   // By sequences.
  int cached_pages = 0;   // Held by the prefix cache alone, and free for any sequence that needs them.
  int spilled_pages = 0;  // Of the prefix cache, in host memory.
  int64_t prompt_tokens = 0;
  int64_t cache_queries = 0;  // The prompt tokens that were looked up in the prefix cache,
  int64_t cache_hits = 0;     // and those that were found.
  int64_t imported_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
  int64_t decode_steps = 0;             // Steps with only decoding rows.
  int64_t decode_distinct_experts = 0;  // StepResult::distinct_experts, summed over those steps.
  Traffic decode_traffic;               // Likewise.
  StepSizes step_sizes;
  DraftStats drafts;
  double step_seconds = 0;  // How long there has been work and no step has ended. It grows if the device hangs.
  bool failed = false;      // The back end threw, and the engine serves no more.
};

struct Scheduling {
  bool prefix_caching = true;
  int doubling_context = 0;  // At which attention makes a prompt's token twice as dear; 0 if it never does.
};

// Every method is thread-safe, and none but measure_limits waits for a step.
class Engine {
 public:
  // Called on the engine's thread, at most once a step, with the progress of all sequences. It must not block.
  using Listener = std::function<void(std::vector<Progress>)>;

  // There is a back end for each data-parallel group. `options` are those that they were made with.
  Engine(std::vector<std::unique_ptr<Backend>> backends, const BackendOptions& options, Listener listener,
         const Speculation& speculation = {}, const Scheduling& scheduling = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  SequenceId submit(Generation generation);

  // Valid at any time, and more than once. Progress that was already on its way may still arrive.
  void cancel(SequenceId sequence);

  // Later sequences find nothing in the prefix cache but what running ones use or leave there.
  void reset_prefix_cache();

  // Accesses are done in their order, a little at a time between steps.
  void access(PageAccess access);

  // Valid at any time. If an import is not complete, its sequence computes the prompt itself.
  void close(HandoverId handover, bool is_complete);

  int groups() const;
  const Capacity& capacity() const;  // Of each group.
  const Speculation& speculation() const { return speculation_; }
  EngineStats stats() const;

  // Runs Backend::measure_limits between two steps.
  HardwareLimits measure_limits();

 private:
  class Loop;
  Speculation speculation_;
  std::unique_ptr<Loop> loop_;
};

}  // namespace headrace
