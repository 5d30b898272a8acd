#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace headrace {

// The angle per position of each pair of channels that turns. The settings are either rope_theta and rope_scaling, or
// one rope_parameters object. A family that turns only a share of a head takes partial_rotary_factor; others refuse it.
std::vector<float> rope_frequencies(const Config& config, int head_size, double default_share);

}  // namespace headrace
