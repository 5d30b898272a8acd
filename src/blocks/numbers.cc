#include "blocks/numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace headrace {
namespace {

float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Moves the exponent and the fraction into place, and then corrects the exponent's bias by a product, which is exact
// for subnormal numbers too.
float from_float16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | magnitude);
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

template <float (*kWiden)(uint16_t)>
void widen(const std::byte* data, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, data + i * sizeof(bits), sizeof(bits));
    out[i] = kWiden(bits);
  }
}

// The code of a magnitude in a format with so many bits of fraction, and with this bias of the exponent.
template <int kFractionBits, int kBias>
uint32_t narrow(float magnitude) {
  constexpr int kDropped = 23 - kFractionBits;
  constexpr float kLeastNormal = 2.0F / (1 << kBias);
  constexpr float kAnchor = kLeastNormal * (1 << kDropped);  // Its last place is the spacing of the subnormal numbers.
  if (magnitude < kLeastNormal) return std::bit_cast<uint32_t>(magnitude + kAnchor) - std::bit_cast<uint32_t>(kAnchor);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t rounded = (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return rounded - ((127 - kBias) << kFractionBits);
}

}  // namespace

void to_floats(DType dtype, const std::byte* data, int64_t count, float* out) {
  switch (dtype) {
    case DType::kFloat32:
      std::memcpy(out, data, count * sizeof(float));
      return;
    case DType::kBFloat16:
      return widen<from_bfloat16>(data, count, out);
    case DType::kFloat16:
      return widen<from_float16>(data, count, out);
  }
}

float from_e4m3(uint8_t code) {
  if ((code & 0x7FU) == 0x7FU) return NAN;
  return from_float16(static_cast<uint16_t>((code & 0x80U) << 8 | (code & 0x7FU) << 7)) * 0x1p8F;
}

float from_e2m1(uint8_t code) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return (code & 8U) != 0 ? -kMagnitudes[code & 7U] : kMagnitudes[code & 7U];
}

float from_e8m0(uint8_t code) { return code == 0xFFU ? NAN : std::ldexp(1.0F, code - 127); }

uint8_t to_e4m3_code(float value) {
  return static_cast<uint8_t>(narrow<3, 7>(std::min(448.0F, std::abs(value))) | (std::signbit(value) ? 0x80U : 0U));
}

uint8_t to_e2m1_code(float value) {
  return static_cast<uint8_t>(narrow<1, 1>(std::min(6.0F, std::abs(value))) | (std::signbit(value) ? 8U : 0U));
}

}  // namespace headrace
