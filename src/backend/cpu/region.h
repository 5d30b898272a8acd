#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace headrace::cpu {

// A range of zeroed memory, in huge pages where the system has them, that costs nothing until it is touched.
class Region {
 public:
  Region() = default;
  explicit Region(int64_t size);  // Throws a SetupError if the system refuses.

  std::byte* data() const { return data_.get(); }
  std::span<std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

// Takes part of a read-only file mapping out of the process's resident set. It can still be read.
void release_mapped(std::span<const std::byte> bytes);

}  // namespace headrace::cpu
