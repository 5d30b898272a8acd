// How often drafts have been right of late.
#pragma once

#include <algorithm>
#include <array>

#include "core/ids.h"
#include "engine/size_class.h"

namespace headrace {

class HitRate {
 public:
  void record(bool hit) {
    hits_ += hit ? 1 : 0;
    trials_ += 1;
  }

  // Old trials count for less and less, so that what has stopped being tried is tried again.
  void fade(float factor) {
    hits_ *= factor;
    trials_ *= factor;
  }

  // Without trials it is `expected`.
  float estimate(float expected) const { return (hits_ + kWeight * expected) / (trials_ + kWeight); }

 private:
  static constexpr float kWeight = 3;

  float hits_ = 0;
  float trials_ = 0;
};

// The chance that a draft is right if those before it are. There is one of these for each sequence, and one for all.
class Acceptance {
 public:
  static constexpr int kLongestMatch = 64;  // Longer ones are no different.

  // Of a guessed token, by the length of the match before it.
  HitRate& after_match(int length) { return guessed_[size_class(std::min(length, kLongestMatch))]; }

  // Of a neural drafter's token, by its place in the proposal.
  HitRate& at_place(int place) { return proposed_[place]; }

  void fade(float factor) {
    for (HitRate& rate : guessed_) rate.fade(factor);
    for (HitRate& rate : proposed_) rate.fade(factor);
  }

 private:
  std::array<HitRate, size_class(kLongestMatch) + 1> guessed_;
  std::array<HitRate, kMaxDrafts> proposed_;
};

}  // namespace headrace
