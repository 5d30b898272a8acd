#include "backend/backend.h"

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include <filesystem>

#include "backend/cpu/cpu_backend.h"
#include "backend/plugin.h"
#include "core/error.h"
#include "core/installation.h"

namespace headrace {
namespace {

SetupError unavailable(std::string_view why) { return SetupError(fmt::format("No GPU can be used: {}", why)); }

// It stays loaded for the life of the process.
const BackendPlugin& load_cuda_plugin() {
  const std::filesystem::path path = installed_file("lib/libheadrace_cuda.so");
  if (!std::filesystem::exists(path)) {
    throw unavailable(fmt::format("this build has no CUDA back end ({} is missing; building it takes the CUDA toolkit)",
                                  path.string()));
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto* plugin = library ? static_cast<const BackendPlugin*>(dlsym(library, kBackendPluginSymbol)) : nullptr;
  if (plugin == nullptr) throw unavailable(dlerror());
  return *plugin;
}

// Throws a SetupError unless the plug-in loads and finds a GPU.
const BackendPlugin& open_cuda_plugin() {
  const BackendPlugin& plugin = load_cuda_plugin();
  if (const auto why = plugin.why_unavailable()) throw unavailable(*why);
  return plugin;
}

}  // namespace

Device resolve_device(Device device) {
  if (device == Device::kCpu) return device;
  try {
    open_cuda_plugin();
    return Device::kCuda;
  } catch (const SetupError& error) {
    if (device == Device::kCuda) throw SetupError(fmt::format("{}. Try --device cpu.", error.what()));
    spdlog::info("{}. Running on the CPU.", error.what());
    return Device::kCpu;
  }
}

std::unique_ptr<Backend> make_backend(Device device, const Model& model, const BackendOptions& options) {
  return resolve_device(device) == Device::kCuda ? open_cuda_plugin().make(model, options)
                                                 : cpu::make_backend(model, options);
}

MemoryNeeds measure_backend(Device device, const Model& model, const BackendOptions& options) {
  return device == Device::kCpu ? cpu::measure_backend(model, options) : load_cuda_plugin().measure(model, options);
}

}  // namespace headrace
