#pragma once

#include "backend/cuda/pass.h"

namespace headrace::cuda {

// A block's routed experts by themselves, for a pass's own tokens or for those of all groups. Every rank routes each
// token anew from the same logits, and so picks the same experts.
class RoutedStage {
 public:
  // Streams are made to be read through a norm, so it takes one of the experts' width. It has no effect on the sums.
  RoutedStage(const Pass& pass, const ExpertWeights& experts, Norm norm, int* distinct_experts)
      : pass_(pass),
        memory_(pass.memory().shard),
        experts_(experts),
        norm_(norm),
        distinct_experts_(distinct_experts) {}

  // The caller fills their logits and inputs, and they stay as they are.
  ExpertRecords own_records() const;

  // Gives each of the pass's tokens what this rank and its peers hold of its weighted sum. With peers, `sums` needs
  // room for Batch::peer_tokens rows, without gaps.
  void run(PerToken<float> sums) const;

 private:
  void run_held(const Pass& pass, const ExpertRecords& records, PerToken<float> sums) const;
  void run_with_peers(PerToken<float> sums) const;

  const Pass& pass_;
  const ShardMemory& memory_;
  const ExpertWeights& experts_;
  Norm norm_;
  int* distinct_experts_;
};

}  // namespace headrace::cuda
