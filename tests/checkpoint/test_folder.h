// A temporary model folder, and a matcher for what goes wrong in it.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "core/error.h"

namespace headrace {

class TestFolder {
 public:
  TestFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "headrace test XXXXXX";
    invariant(::mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
    path_ = pattern;
  }
  TestFolder(const TestFolder&) = delete;
  TestFolder& operator=(const TestFolder&) = delete;
  ~TestFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(std::string_view name, std::string_view content) const {
    std::ofstream(path_ / name, std::ios::binary) << content;
    return path_ / name;
  }

  std::filesystem::path write_safetensors(std::string_view name, std::string_view header, std::string_view data) const {
    const uint64_t length = header.size();
    return write(name, std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(header).append(data));
  }

 private:
  std::filesystem::path path_;
};

// Matches a function that throws a SetupError whose message has all of these parts.
template <typename... Parts>
auto is_refused_with(const Parts&... parts) {
  return testing::ThrowsMessage<SetupError>(testing::AllOfArray({testing::HasSubstr(std::string(parts))...}));
}

}  // namespace headrace
