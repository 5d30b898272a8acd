#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace headrace {

// A whole file of a checkpoint, mapped read-only. Moving it does not move its bytes.
class MappedFile {
 public:
  // Throws a SetupError that names the file if it cannot be read, or is a Git LFS pointer in place of the real file.
  explicit MappedFile(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), bytes().size()}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

}  // namespace headrace
