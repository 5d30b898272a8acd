#include "backend/cuda/sampler/lanes.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "core/error.h"

namespace headrace::cuda {

Lanes carve_lanes(Carver& carver, int count, int vocabulary) {
  if (vocabulary > kMaxVocabulary) {
    throw SetupError(fmt::format("the GPU sampler takes a vocabulary of up to {} tokens, not {}; use --device cpu",
                                 kMaxVocabulary, vocabulary));
  }
  return {.lanes = carver.take<DeviceLane>(count),
          .occurrences = carver.take<uint32_t>(int64_t{count} * vocabulary),
          .vocabulary = vocabulary};
}

// The sources are pageable memory, which CUDA has staged by the time that each copy returns.
void bind_lane(const Lanes& lanes, Lane lane, const Sampling& sampling, std::span<const Token> prompt,
               std::span<const Token> output, cudaStream_t stream) {
  invariant(sampling.biased.size() <= kMaxBiasedTokens && sampling.suppressed.size() <= kMaxSuppressedTokens &&
                sampling.stop_tokens.size() <= kMaxStopTokens,
            "validation bounds the sampler's lists");
  DeviceLane bound{.distribution = sampling.distribution,
                   .stop_count = static_cast<int>(sampling.stop_tokens.size()),
                   .biased_count = static_cast<int>(sampling.biased.size()),
                   .suppressed_count = static_cast<int>(sampling.suppressed.size()),
                   .suppressed_until = sampling.suppressed_until};
  std::ranges::copy(sampling.stop_tokens, bound.stop_tokens);
  std::ranges::copy(sampling.biased, bound.biased);
  std::ranges::copy(sampling.suppressed, bound.suppressed);
  check(cudaMemcpyAsync(&lanes[lane], &bound, sizeof bound, cudaMemcpyHostToDevice, stream));

  if (!sampling.distribution.penalties.any()) return;
  std::vector<uint32_t> occurrences(lanes.vocabulary);
  for (const Token token : prompt) occurrences.at(token) = Lanes::kInPrompt;
  for (const Token token : output) ++occurrences.at(token);
  check(cudaMemcpyAsync(lanes.occurrences_of(lane), occurrences.data(), occurrences.size() * sizeof(uint32_t),
                        cudaMemcpyHostToDevice, stream));
}

}  // namespace headrace::cuda
