#include "backend/cpu/layers/router.h"

#include <algorithm>
#include <array>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/weight_store.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

// Keeps the candidates of the largest weights in order, and of equal ones the earlier. Even NaN fills a free place.
class Ranking {
 public:
  explicit Ranking(std::span<Pick> best) : best_(best) {}

  void offer(Pick candidate) {
    size_t place = std::min(offered_++, best_.size());
    for (; place > 0 && candidate.weight > best_[place - 1].weight; --place) {
      if (place < best_.size()) best_[place] = best_[place - 1];
    }
    if (place < best_.size()) best_[place] = candidate;
  }

 private:
  std::span<Pick> best_;
  size_t offered_ = 0;
};

}  // namespace

Router::Router(const Experts& block)
    : block_(block),
      group_size_(block.count() / block.groups),
      selection_bias_(block.selection_bias ? read_vector(*block.selection_bias) : std::vector<float>(block.count())) {
  invariant(block.active <= block.active_groups * group_size_ && block.active_groups <= block.groups,
            "a router has enough experts to pick from");
}

void Router::pick(float* logits, std::span<Pick> picks) const {
  const std::span scores(logits, block_.count());
  const bool picks_by_logit = block_.scoring == Experts::Scoring::kSigmoid && !block_.selection_bias;
  if (block_.scoring == Experts::Scoring::kSoftmax) {
    softmax(scores);
  } else if (!picks_by_logit) {
    for (float& score : scores) score = sigmoid(score);
  }
  pick_best(scores, picks);

  float total = 0;
  for (Pick& pick : picks) {
    pick.weight = picks_by_logit ? sigmoid(scores[pick.expert]) : scores[pick.expert];
    total += pick.weight;
  }
  for (Pick& pick : picks) pick.weight *= block_.scale / (block_.renormalize ? total + 1e-20F : 1);
}

void Router::pick_best(std::span<const float> scores, std::span<Pick> picks) const {
  Ranking ranking(picks);
  const auto offer_group = [&](int group) {
    for (int i = group * group_size_; i < (group + 1) * group_size_; ++i) ranking.offer({i, merit(scores, i)});
  };
  if (block_.groups == 1) return offer_group(0);
  for (const Pick& group : best_groups(scores)) offer_group(group.expert);
}

// In the order of their indices, which stand in the place of experts.
std::vector<Pick> Router::best_groups(std::span<const float> scores) const {
  std::vector<Pick> groups(block_.active_groups);
  Ranking ranking(groups);
  for (int group = 0; group < block_.groups; ++group) {
    std::array<Pick, 2> leaders;
    Ranking members(leaders);
    for (int i = group * group_size_; i < (group + 1) * group_size_; ++i) members.offer({i, merit(scores, i)});
    ranking.offer({group, leaders[0].weight + leaders[1].weight});
  }
  std::ranges::sort(groups, {}, &Pick::expert);
  return groups;
}

}  // namespace headrace::cpu
