#include "backend/cpu/residual_stream.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/weight_store.h"

namespace headrace::cpu {

ResidualStream::ResidualStream(const Model& model, int max_tokens, ScratchPlan& scratch)
    : width_(model.hidden_size), sum_(scratch.add(max_tokens, model.hidden_size)) {
  if (model.mixes.empty()) return;
  for (const ResidualMix& mix : model.mixes) {
    std::vector<float> score = read_vector(mix.score);
    std::ranges::transform(score, read_vector(mix.norm.weight), score.begin(), std::multiplies());
    sites_.push_back({std::move(score), mix.norm.epsilon, static_cast<int>(saved_.size()), mix.saves});
    if (mix.saves) saved_.push_back(scratch.add(max_tokens, model.hidden_size));
  }
  mixed_ = scratch.add(max_tokens, model.hidden_size);
  shares_ = scratch.add(max_tokens, static_cast<int>(saved_.size()) + 1);
}

Rows ResidualStream::read(int site, int tokens, Executor& executor) const {
  if (sites_.empty()) return sum(executor);
  const Site& here = sites_[site];
  executor.for_tokens(tokens, [&](int token) {
    mix(here, token, executor);
    if (!here.saves) return;
    std::copy_n(sum(executor)[token], width_, executor.rows(saved_[here.saved])[token]);
    std::fill_n(sum(executor)[token], width_, 0.0F);
  });
  return executor.rows(mixed_);
}

void ResidualStream::mix(const Site& site, int token, const Executor& executor) const {
  const auto source = [&](int i) {
    return std::span<const float>(executor.rows(i < site.saved ? saved_[i] : sum_)[token], width_);
  };
  const std::span shares(executor.rows(shares_)[token], site.saved + 1);
  for (int i = 0; i <= site.saved; ++i) {
    const float mean_square = dot(source(i), source(i).data()) / static_cast<float>(width_);
    shares[i] = dot(source(i), site.score.data()) / std::sqrt(mean_square + site.epsilon);
  }
  softmax(shares);

  float* mixed = executor.rows(mixed_)[token];
  std::fill_n(mixed, width_, 0.0F);
  for (int i = 0; i <= site.saved; ++i) add_scaled(source(i), shares[i], mixed);
}

}  // namespace headrace::cpu
