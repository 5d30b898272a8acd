#pragma once

#include <algorithm>
#include <bit>

namespace headrace {

inline constexpr int kSizeClasses = 32;

// Groups positive counts for statistics: each up to 8 has a class of its own, and then there are two for each doubling.
constexpr int size_class(int count) {
  if (count <= 8) return count - 1;
  const auto width = static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1)));
  return std::min(2 * width + ((count - 1) >> (width - 2) & 1), kSizeClasses - 1);
}

}  // namespace headrace
