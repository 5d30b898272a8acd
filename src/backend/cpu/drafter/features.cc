#include "backend/cpu/drafter/features.h"

#include <algorithm>

namespace headrace::cpu {

FeatureReader::FeatureReader(const Features& features, LayerSetup& setup)
    : features_(features),
      width_(setup.model.hidden_size),
      tap_norms_(features.tap_norms.begin(), features.tap_norms.end()),
      joint_norm_(features.joint_norm),
      fuse_(Projection::if_any(features.fuse, setup)),
      joint_(setup.add_buffer(static_cast<int>(features.taps.size()) * width_)) {}

void FeatureReader::offer(int site, bool is_mix, Rows stream, int tokens, Executor& executor) const {
  if (is_mix != features_.taps_mixes) return;
  for (int tap = 0; tap < std::ssize(features_.taps); ++tap) {
    if (features_.taps[tap] != site) continue;
    const Rows part = executor.rows(joint_).from(0, tap * width_);
    executor.for_tokens(tokens, [&](int token) {
      std::copy_n(stream[token], width_, part[token]);
      if (!tap_norms_.empty()) tap_norms_[tap].apply(part[token], part[token]);
    });
  }
}

Rows FeatureReader::finish(int tokens, Executor& executor) const {
  const Rows joint = executor.rows(joint_);
  if (joint_norm_) executor.for_tokens(tokens, [&](int token) { joint_norm_->apply(joint[token], joint[token]); });
  if (!fuse_) return joint;
  const Product fused = fuse_->of(joint, tokens, executor);
  executor.multiply({fused});
  return fused.out;
}

}  // namespace headrace::cpu
