#pragma once

#include <span>
#include <vector>

#include "blocks/blocks.h"

namespace headrace::cpu {

struct Pick {
  static constexpr int kNone = -1;  // For a row of padding.

  int expert = 0;  // Among all of the block's, held or not.
  float weight = 0;
};

// Chooses a token's experts and their weights, as `Experts` defines.
class Router {
 public:
  explicit Router(const Experts& block);

  // Overwrites `logits`. The picks come best first, and are distinct and valid for any bits.
  void pick(float* logits, std::span<Pick> picks) const;

 private:
  float merit(std::span<const float> scores, int expert) const { return scores[expert] + selection_bias_[expert]; }
  void pick_best(std::span<const float> scores, std::span<Pick> picks) const;
  std::vector<Pick> best_groups(std::span<const float> scores) const;

  const Experts& block_;
  int group_size_;
  std::vector<float> selection_bias_;
};

}  // namespace headrace::cpu
