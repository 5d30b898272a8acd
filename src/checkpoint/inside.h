#pragma once

#include <algorithm>
#include <filesystem>
#include <string_view>

namespace headrace {

// Whether a name, joined to a folder, stays inside it. This tests the name alone: links may lead anywhere, as those of
// the Hugging Face cache do.
inline bool is_inside(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && !name.contains('\0') && path.is_relative() &&
         std::ranges::none_of(path, [](const std::filesystem::path& part) { return part == ".."; });
}

}  // namespace headrace
