// The number formats of checkpoints, on the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace headrace {

// `data` need not be aligned.
void to_floats(DType dtype, const std::byte* data, int64_t count, float* out);

float from_e4m3(uint8_t code);
float from_e2m1(uint8_t code);
float from_e8m0(uint8_t code);

// These round to nearest even, and saturate.
uint8_t to_e4m3_code(float value);
uint8_t to_e2m1_code(float value);

}  // namespace headrace
