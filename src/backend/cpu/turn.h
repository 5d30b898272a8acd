// What a lane remembers between steps, and how a row moves it on.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/sampler.h"
#include "backend/step.h"

namespace headrace::cpu {

struct LaneState {
  Sampler sampler;
  int position = 0;  // How many tokens the caches hold, and thus where the anchor stands.
  Token anchor = 0;
  bool stopped = false;
  Drafts proposal;
};

// One row's part in a step. Setting the lane's position is the whole commit: the caches ignore what lies beyond it.
class Turn {
 public:
  // Settles a decoding row's position and drafts. `masks` is empty unless the row is constrained.
  Turn(const Row& row, LaneState& lane, std::span<const uint32_t> masks, bool traces_drafts);

  // With the position and the number of drafts as they really are.
  const Row& row() const { return row_; }
  const LaneState& lane() const { return lane_; }

  // How many tokens it runs, and after how many of the last of them it may draw.
  int tokens() const { return idle_ ? 0 : row_.token_count(); }
  int draws() const { return row_.phase == Phase::kDecode ? tokens() : (row_.draws ? 1 : 0); }
  Token token(int index) const;

  // Scores row().scored[index]. Several threads may do so at once, and while one draws.
  void score(int index, const LogitRow& logits);
  // Makes the next draw. Returns whether it accepted a draft, so that another is due.
  bool draw(const LogitRow& logits);

  // For the drafter, after the draws: the token that follows a committed one, and the lane's latest, drawn or drafted.
  Token token_after(int index) const;
  Token last_token() const;

  bool wants_draft() const;
  // Adds a draft to the lane's proposal, unless `confidence` ends that.
  void draft(const LogitRow& logits, std::optional<float> confidence);

  void report(StepResult& result) const;

 private:
  Row row_;
  LaneState& lane_;
  std::span<const uint32_t> masks_;
  Token anchor_;
  bool idle_;
  Drafts drafts_;
  bool guessed_ = false;
  std::vector<ScoredToken> drawn_, scored_;

  float confidence_ = 1;  // In the whole proposal.
  bool is_cut_ = false;
  bool traces_drafts_;
  std::vector<TracedDraft> traced_;
};

}  // namespace headrace::cpu
