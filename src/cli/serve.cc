#include "cli/serve.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "cli/draft_log.h"

namespace headrace {
namespace {

std::atomic<bool> serving = false;

// While the model loads there is nothing to wind down, and a second signal means that the user will not wait.
void on_signal(int number) {
  if (!serving.exchange(false)) std::_Exit(128 + number);
}

}  // namespace

int run_serve(const ServerOptions& options) {
  std::signal(SIGINT, on_signal);
  std::signal(SIGTERM, on_signal);
  std::signal(SIGPIPE, SIG_IGN);  // A closed log pipe must not end the service.

  const auto start = std::chrono::steady_clock::now();
  Server server(options);
  serving = true;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  spdlog::info("Ready in {:.1f} s, at http://{}", elapsed.count(), server.address());

  DraftLog draft_log;
  while (serving) {
    const EngineStats stats = server.engine().stats();
    draft_log.update(stats.drafts);
    if (stats.failed) {
      spdlog::error("Stopping, because the engine has failed");
      return EXIT_FAILURE;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  draft_log.flush(server.engine().stats().drafts);
  spdlog::info("Stopping");
  return EXIT_SUCCESS;
}

}  // namespace headrace
