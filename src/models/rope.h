#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace headrace {

// The angle per position of each of a head's head_size / 2 pairs of channels. The settings are either rope_theta and
// rope_scaling, or one rope_parameters object.
std::vector<float> rope_frequencies(const Config& config, int head_size);

}  // namespace headrace
