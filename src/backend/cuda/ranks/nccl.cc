#include "backend/cuda/ranks/nccl.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/installation.h"

namespace headrace::cuda {
namespace {

constexpr const char* kPathVariable = "VLLM_NCCL_SO_PATH";

// The system's comes first, and then pip's, which lies beside an installed package.
std::vector<std::string> candidates() {
  if (const char* path = std::getenv(kPathVariable); path != nullptr && *path != '\0') return {path};
  return {"libnccl.so.2", installed_file("../nvidia/nccl/lib/libnccl.so.2"), "/usr/local/cuda/lib64/libnccl.so.2"};
}

SetupError unusable(const std::string& why) {
  return SetupError(
      fmt::format("Several ranks on GPUs need NCCL, which does not load: {}. Install libnccl2 or pip's "
                  "nvidia-nccl-cu13, or set {} to the path of libnccl.so.2.",
                  why, kPathVariable));
}

void* open_library() {
  std::string first_error;
  for (const std::string& path : candidates()) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    if (first_error.empty()) first_error = dlerror();
  }
  throw unusable(first_error);
}

}  // namespace

Nccl Nccl::load() {
  const auto find = [library = open_library()]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) throw unusable(dlerror());
  };
  Nccl nccl{};
  find(nccl.get_unique_id, "ncclGetUniqueId");
  find(nccl.init_rank, "ncclCommInitRank");
  find(nccl.destroy, "ncclCommDestroy");
  find(nccl.get_async_error, "ncclCommGetAsyncError");
  find(nccl.get_error_string, "ncclGetErrorString");
  find(nccl.get_last_error, "ncclGetLastError");
  find(nccl.all_reduce, "ncclAllReduce");
  find(nccl.reduce_scatter, "ncclReduceScatter");
  find(nccl.all_gather, "ncclAllGather");
  return nccl;
}

void Nccl::check(Result result) const {
  if (result == Result::kSuccess) return;
  throw std::runtime_error(fmt::format("NCCL failed: {}. {}", get_error_string(result), get_last_error(nullptr)));
}

}  // namespace headrace::cuda
