// The entry point of a back end that is loaded at run time, so that one install also starts without its driver.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace headrace {

struct BackendPlugin {
  // Why the machine offers no device, or nothing if it has one. An unsupported device is refused by `make`.
  std::optional<std::string> (*why_unavailable)();
  std::unique_ptr<Backend> (*make)(const Model& model, const BackendOptions& options);
  MemoryNeeds (*measure)(const Model& model, const BackendOptions& options);  // Needs no device.
};

// The name of the plug-in's `extern "C" const BackendPlugin`.
inline constexpr const char* kBackendPluginSymbol = "headrace_backend_plugin";

}  // namespace headrace
