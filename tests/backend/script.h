// Plays the host's part in speculation, and foresees what the back end must report.
//
// Its sequences sample at so high a temperature that the noise alone decides. The text and a drafter's proposals are
// thus known beforehand and are the same on every device, while logprobs, which are raw, still show the model's work.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/rig.h"

namespace headrace::testing {

// What a decoding row is given.
struct Attempt {
  enum class Kind : uint8_t {
    kLong,   // A guess with tokens to spare.
    kShort,  // One that ends after `right` drafts.
    kEmpty,
    kMistaken,  // Wrong at the anchor, and right after it.
    kAhead,     // It starts after the anchor.
  };

  Kind kind = Kind::kEmpty;
  int drafts = 0;
  int right = kMaxDrafts;  // The guess is wrong in the draft after these, and only there.
  int proposes = 0;
};

// Goes through every number of drafts with every number of them right, and the guesses that do not hold.
Attempt nth_attempt(int index);

class Script {
 public:
  Script(Rig& rig, const Model& model) : rig_(rig), model_(model) {}

  // The text depends only on the lane and the prompt's length. With `stop_draw`, the lane stops at that draw, counted
  // from 0, or if the same token comes before, there.
  Sequence& seat(int lane, int prompt_length, std::optional<int> stop_draw = {});

  // Both ask for less where the context or the chunk ends.
  Row prefill(int lane, int count, int proposes = 0);
  Row decode(int lane, Attempt attempt);

  // Where the lane stands once its rows have run.
  int position(int lane) const { return parts_.at(lane).anchor; }

  // Compares all runs and all text with what they had to be, and names the first row that went wrong.
  ::testing::AssertionResult was_followed() const;

 private:
  struct Expected {
    Run run;
    int anchor = 0;
    Attempt attempt;
  };

  // One sequence's.
  struct Part {
    uint64_t seed = 0;
    std::vector<Token> text;
    std::optional<Token> stop_token;
    int anchor = 0;
    bool stopped = false;
    std::vector<Expected> runs;
  };

  static Guess guess_for(const Part& part, const Attempt& attempt);
  // Files what a row with these drafts draws and proposes.
  void foresee(Part& part, Row& row, const Drafts& drafts, bool guessed, const Attempt& attempt) const;

  Rig& rig_;
  const Model& model_;
  std::map<int, Part> parts_;
};

}  // namespace headrace::testing
