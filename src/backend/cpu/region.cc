#include "backend/cpu/region.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/portable.h"

namespace headrace::cpu {

Region::Region(int64_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    throw SetupError(fmt::format(
        "cannot reserve {} MiB of memory: {}. Raise `ulimit -v`, or lower --max-model-len or --max-num-seqs.",
        size >> 20, std::generic_category().message(errno)));
  }
  madvise(data, size, MADV_HUGEPAGE);
  data_ = {static_cast<std::byte*>(data), Unmap{static_cast<size_t>(size)}};
}

void Region::Unmap::operator()(std::byte* data) const { munmap(data, size); }

void release_mapped(std::span<const std::byte> bytes) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  const uintptr_t first = round_up(start, page);
  const uintptr_t end = (start + bytes.size()) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace headrace::cpu
