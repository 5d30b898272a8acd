#pragma once

#include <filesystem>

namespace headrace {

// A path in the tree whose bin/ holds this program.
inline std::filesystem::path installed_file(const std::filesystem::path& path) {
  return std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / path;
}

}  // namespace headrace
