#pragma once

#include <cstdint>

namespace headrace {

// The element type of a stored tensor, or of activations and caches.
enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

}  // namespace headrace
