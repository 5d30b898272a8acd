// A back end plug-in whose first step fails, or hangs if DEVICE_HANGS is set.
// tests/e2e/test_operation.py puts it in the CUDA back end's place.
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "backend/plugin.h"
#include "engine/fake_backend.h"

namespace headrace {
namespace {

std::optional<std::string> why_unavailable() { return std::nullopt; }

std::unique_ptr<Backend> make(const Model& /*model*/, const BackendOptions& options) {
  auto backend = std::make_unique<FakeBackend>(options, 4, 1);
  backend->before_collect = [] {
    while (std::getenv("DEVICE_HANGS") != nullptr) pause();
    throw std::runtime_error("the device is gone");
  };
  return backend;
}

}  // namespace

extern "C" const BackendPlugin headrace_backend_plugin{why_unavailable, make};

}  // namespace headrace
