#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace headrace {

inline constexpr double kDefaultTheta = 10'000;

// The angle per position of each pair of channels that turns. The settings are either rope_theta and rope_scaling, or
// one rope_parameters object. A family that turns only a share of a head takes partial_rotary_factor; others refuse it.
std::vector<float> rope_frequencies(const Config& config, int head_size, double default_share, double default_theta);

struct Rotation {
  std::vector<float> frequencies;
  double score_gain = 1;
};

bool has_yarn(const Config& config);

// YaRN (arXiv:2309.00071) as DeepSeek applies it: sines and cosines keep their size, and the whole score grows. A
// config without scaling gives the plain frequencies.
Rotation latent_yarn(const Config& config, int rotated_channels);

// YaRN as transformers applies it to heads that turn as a whole: sines and cosines grow, and so the score does by the
// square of that.
Rotation whole_head_yarn(const Config& config, int head_size);

}  // namespace headrace
