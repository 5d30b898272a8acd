// A step: a batch of rows, each of which advances one sequence by one or more tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/drafts.h"
#include "backend/sampling.h"
#include "blocks/rank_layout.h"
#include "core/ids.h"

namespace headrace {

// Stated by the scheduler, and never inferred from a length.
enum class Phase : uint8_t {
  // Runs the token that the lane drew last, which the host may not have seen yet, and any drafts. It commits the caches
  // and the lane to what was accepted. If the lane has stopped, it changes nothing and draws nothing.
  kDecode,
  kPrefill,  // Runs the row's `tokens`.
};

// A copy of a prefill row's state as it stands after `position` of the sequence's tokens, which is within the row or at
// its end. Rows can later read it as their state.
struct Snapshot {
  int position = 0;
  std::span<const Page> state;
};

inline constexpr int kMaxRowSnapshots = 4;

// The spans need to live only until Backend::launch returns.
struct Row {
  Lane lane{};
  Phase phase = Phase::kPrefill;
  // How many of the sequence's tokens the caches already hold. For a decoding row only the lane knows that, since
  // drafts may be in flight, and this is the most that it can be.
  int position = 0;
  std::span<const Token> tokens;  // Empty when decoding.

  std::span<const Page> kv_pages;       // For position + token_count() tokens, and the drafter's reach if it proposes.
  std::span<const Page> chunk_pages;    // Likewise, from the start of the row's chunk. A row lies within one chunk.
  std::span<const Page> read_state;     // Empty if the row starts from a zero state.
  std::span<const Page> write_state;    // Usually the same slot.
  std::span<const Snapshot> snapshots;  // Ascending.

  bool draws = false;               // Whether to draw the token that follows the row's last.
  std::optional<int> top_logprobs;  // Without it, a drawn token comes with only `token` and `finite` set.
  bool constrained = false;         // Whether its draws need masks: see Backend::constrain.

  int drafts = 0;  // The most that a decoding row verifies. choose_drafts() says which.
  Guess guess;

  // The model's drafter caches the tokens of every row. After a draw it can also leave a proposal in the lane, for the
  // next row only. One with a confidence head cuts that where the product of its confidences falls below the minimum.
  int proposes = 0;
  float min_confidence = 0;
  Token following = 0;  // The token after the last of a row that does not draw, which a drafter may need.

  // Prompt logprobs: scored[i] is the token that follows tokens[first_scored + i].
  std::span<const Token> scored;
  int first_scored = 0;
  int top_scored_logprobs = 0;

  // The most tokens that it runs.
  int token_count() const { return phase == Phase::kDecode ? 1 + drafts : static_cast<int>(tokens.size()); }
};

// Decoding rows come first, and a lane has at most one row. A step may be empty.
using Step = std::span<const Row>;

// The most that any group has in a step. All ranks get the same, and it alone fixes the collectives between groups.
struct StepSize {
  int tokens = 0;
  int decoding_rows = 0;
  int decoding_row_tokens = 0;  // In one such row.
  bool prefills = false;

  static StepSize of(Step step) {
    StepSize size;
    for (const Row& row : step) {
      const bool decodes = row.phase == Phase::kDecode;
      size.tokens += row.token_count();
      size.decoding_rows += decodes ? 1 : 0;
      size.decoding_row_tokens = std::max(size.decoding_row_tokens, decodes ? row.token_count() : 0);
      size.prefills |= !decodes;
    }
    return size;
  }

  // Makes room for another group's step.
  void cover(const StepSize& other) {
    tokens = std::max(tokens, other.tokens);
    decoding_rows = std::max(decoding_rows, other.decoding_rows);
    decoding_row_tokens = std::max(decoding_row_tokens, other.decoding_row_tokens);
    prefills |= other.prefills;
  }
};

// What one row that draws has added to its sequence.
struct Run {
  int count = 0;         // The accepted drafts and one token more, but none after a token that stops the lane.
  int verified = 0;      // How many drafts it ran.
  bool guessed = false;  // Whether they came from its guess.
  Drafts proposal;       // What the drafter left in the lane.
};

// A drafter's draw under its raw distribution, with kMaxTopLogprobs alternatives.
struct TracedDraft {
  ScoredToken draw;
  float confidence = 1;
};

struct StepResult {
  std::vector<Run> runs;            // One for each row that draws, in the rows' order.
  std::vector<ScoredToken> drawn;   // The tokens of those runs.
  std::vector<TracedDraft> traced;  // With BackendOptions::trace_drafts, the drafts of those runs' proposals.
  std::vector<ScoredToken> scored;  // One for each scored token, in the rows' order.
  int64_t distinct_experts = 0;     // This rank's routed experts that got a token, summed over the blocks.
  Traffic traffic;
};

}  // namespace headrace
