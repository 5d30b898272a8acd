#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace headrace {

inline std::string format_bytes(int64_t bytes) {
  const auto mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

}  // namespace headrace
