#include "ranks/world.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

#include "core/error.h"
#include "core/installation.h"

namespace headrace::ranks {

Join& load_mpi() {
  const std::filesystem::path path = installed_file("lib/libheadrace_mpi.so");
  if (!std::filesystem::exists(path)) {
    throw SetupError(
        "--tensor-parallel-size and --data-parallel-size above 1 need MPI, and this build has none. Install Open MPI "
        "(the packages libopenmpi-dev and openmpi-bin), and build again.");
  }
  // MPI's own plug-ins look its symbols up.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* join = library != nullptr ? dlsym(library, kJoinSymbol) : nullptr;
  if (join == nullptr) {
    throw SetupError(fmt::format("Several ranks need MPI, which does not load: {}. Install openmpi-bin.", dlerror()));
  }
  return *reinterpret_cast<Join*>(join);
}

}  // namespace headrace::ranks
