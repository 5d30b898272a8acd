#pragma once

#include <optional>
#include <vector>

#include "backend/cpu/layers/layer.h"

namespace headrace::cpu {

// Gathers what a drafter reads of the target during a pass, as `Features` defines. Its scratch outlasts the layers.
class FeatureReader {
 public:
  FeatureReader(const Features& features, LayerSetup& setup);

  // Offers the stream before a block, as the sum and then as the block reads it.
  void offer(int site, bool is_mix, Rows stream, int tokens, Executor& executor) const;

  // Each token's feature, once all sites have been offered.
  Rows finish(int tokens, Executor& executor) const;

 private:
  const Features& features_;
  int width_;
  std::vector<Norm> tap_norms_;
  std::optional<Norm> joint_norm_;
  std::optional<Projection> fuse_;
  Buffer joint_;
};

}  // namespace headrace::cpu
