// Where a sequence leaves checkpoints while it prefills: at the places where later prompts are likely to branch.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace headrace {

struct CachePolicy {
  // So many tokens are cheaper to recompute than to keep a state for. Of two places as near as this, the earlier serves
  // both.
  int spacing = 16;
  // A long prompt has a checkpoint this often, so that a change or an interruption does not cost all of it.
  int interval = 32'768;
};

class CheckpointPlan {
 public:
  struct Prompt {
    int length = 0;
    int start = 0;                    // What came from the cache.
    int fork = 0;                     // Where it leaves the prompts that the cache has seen.
    std::span<const int> boundaries;  // Between messages, ascending.
  };

  // Leaves none.
  CheckpointPlan() = default;

  // A model that `rewinds` has no use for a checkpoint at any one place. Its checkpoints only say when to file pages.
  CheckpointPlan(const CachePolicy& policy, bool rewinds, const Prompt& prompt);

  // Names a checkpoint to come that serves a prompt which branches at `fork`. It adds one there unless the rows that
  // are `planned` have passed it.
  std::optional<int> promise(int fork, int planned);

  // Those of a row that runs from `first` to `end`, and no more than it can have.
  std::vector<int> of_row(int first, int end) const;

  // The rows up to `position` have landed.
  void landed(int position);

  bool empty() const { return positions_.empty(); }
  bool includes(int position) const;

 private:
  int add(int position);

  int spacing_ = 0;
  bool rewinds_ = false;
  std::vector<int> positions_;  // Ascending, and not yet landed.
};

}  // namespace headrace
