// A step: a batch of rows, each of which advances one sequence by one or more tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/sampling.h"
#include "core/ids.h"

namespace headrace {

// Stated by the scheduler, and never inferred from a length.
enum class Phase : uint8_t {
  kDecode,   // Runs the token that the lane drew last, which the host may not have seen yet. Always draws.
  kPrefill,  // Runs the row's `tokens`.
};

// The spans need to live only until Backend::launch returns.
struct Row {
  Lane lane{};
  Phase phase = Phase::kPrefill;
  int position = 0;               // How many of the sequence's tokens the caches already hold.
  std::span<const Token> tokens;  // Empty when decoding.

  std::span<const Page> kv_pages;     // Enough for position + token_count() tokens.
  std::span<const Page> chunk_pages;  // Likewise, from the start of the row's chunk. A row lies within one chunk.
  std::span<const Page> read_state;   // Empty if the row starts from a zero state.
  std::span<const Page> write_state;  // Usually the same slot.

  bool draws = false;               // Whether to draw the token that follows the row's last.
  std::optional<int> top_logprobs;  // Without it, a drawn token comes with only `token` and `finite` set.

  // Prompt logprobs: scored[i] is the token that follows tokens[first_scored + i].
  std::span<const Token> scored;
  int first_scored = 0;
  int top_scored_logprobs = 0;

  int token_count() const { return phase == Phase::kDecode ? 1 : static_cast<int>(tokens.size()); }
};

// Decoding rows come first, and a lane has at most one row. A step may be empty.
using Step = std::span<const Row>;

struct StepResult {
  std::vector<ScoredToken> drawn;   // One for each row that draws, in the rows' order.
  std::vector<ScoredToken> scored;  // One for each scored token, in the rows' order.
  int64_t distinct_experts = 0;     // The routed experts that got a token, summed over the blocks.
};

}  // namespace headrace
