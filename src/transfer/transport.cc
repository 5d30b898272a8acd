#include "transfer/transport.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/installation.h"

namespace headrace::transfer {
namespace {

// The environment may say otherwise.
constexpr std::pair<const char*, const char*> kSettings[] = {
    {"UCX_TCP_CONN_NB", "y"},                                  // Connecting to a lost peer must not hold up the others.
    {"UCX_TCP_CM_REUSEADDR", "y"},                             // A server that is started again gets its port.
    {"UCX_TCP_TX_SEG_SIZE", "64k"}, {"UCX_DEBUG_SIGNO", "0"},  // UCX would take SIGHUP for itself.
    {"UCX_VFS_ENABLE", "n"},
};

Open& load_ucx() {
  const std::filesystem::path path = installed_file("lib/libheadrace_ucx.so");
  if (!std::filesystem::exists(path)) {
    throw SetupError("--kv-transfer-config needs UCX, and this build has none. Install libucx-dev, and build again.");
  }
  for (const auto& [name, value] : kSettings) ::setenv(name, value, 0);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* open = library != nullptr ? dlsym(library, kOpenSymbol) : nullptr;
  if (open == nullptr) {
    throw SetupError(
        fmt::format("--kv-transfer-config needs UCX, which does not load: {}. Install libucx0.", dlerror()));
  }
  return *reinterpret_cast<Open*>(open);
}

}  // namespace

std::unique_ptr<Transport> open_transport(const Address& own) {
  const std::optional<std::string> interface = interface_of(own.ip);
  if (!interface) {
    throw SetupError(
        fmt::format("No running network interface has the address {}. Set kv_ip in --kv-transfer-config to the one "
                    "that peers reach.",
                    own.host()));
  }
  std::unique_ptr<Transport> transport;
  load_ucx()(*interface, transport);
  return transport;
}

}  // namespace headrace::transfer
