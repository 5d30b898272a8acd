#include "blocks/weights.h"

#include <bit>
#include <cstring>

#include "core/error.h"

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

}  // namespace

void read_floats(const Weight& weight, int64_t first, int64_t count, float* out) {
  invariant(first >= 0 && count >= 0 && count <= weight.size() - first, "a read stays inside its weight");
  if (const auto* random = std::get_if<RandomValues>(&weight.values)) {
    const RandomValues values = *random;  // A copy, which `out` cannot alias.
    for (int64_t i = 0; i < count; ++i) out[i] = values[first + i];
    return;
  }
  const auto& stored = std::get<StoredValues>(weight.values);
  float* next = out;
  stored.for_each_piece(first, count, [&](std::span<const std::byte> piece) {
    const int64_t length = std::ssize(piece) / size_of(stored.dtype);
    to_floats(stored.dtype, piece.data(), length, next);
    next += length;
  });
  if (stored.offset == 0) return;
  for (float& value : std::span(out, count)) value += stored.offset;
}

}  // namespace headrace
