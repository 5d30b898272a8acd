#include "core/mapped_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace headrace {
namespace {

[[noreturn]] void cannot_read(const std::filesystem::path& path, std::error_code cause) {
  throw SetupError(fmt::format("cannot read {}: {}", path.string(), cause.message()));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code cause;
  const size_t size = std::filesystem::file_size(path, cause);
  if (cause) cannot_read(path, cause);
  if (size == 0) return;

  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) cannot_read(path, {errno, std::generic_category()});
  void* data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  cause = {errno, std::generic_category()};
  ::close(descriptor);
  if (data == MAP_FAILED) cannot_read(path, cause);
  data_ = {static_cast<std::byte*>(data), Unmap{size}};

  if (text().starts_with("version https://git-lfs")) {
    throw SetupError(
        fmt::format("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path.string()));
  }
}

void MappedFile::Unmap::operator()(std::byte* data) const { ::munmap(data, size); }

}  // namespace headrace
