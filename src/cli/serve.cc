#include "cli/serve.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <thread>

#include "cli/draft_log.h"

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kTimeoutsUntilGivingUp = 5;

std::atomic<bool> ready = false;
std::atomic<int> stop_signal = 0;

// While the model loads there is nothing to wind down, and a second signal means that the user will not wait.
void on_signal(int number) {
  if (!ready || stop_signal.exchange(number) != 0) std::_Exit(128 + number);
}

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// The allocator would keep what a burst or a few huge bodies took, and once more for each thread.
class HeapTrimmer {
 public:
  HeapTrimmer() {
    mallopt(M_MMAP_THRESHOLD, kLargeBlockBytes);
    mallopt(M_TRIM_THRESHOLD, 2 * kLargeBlockBytes);
  }

  // It holds up other threads' allocations, so call it only while no request is open.
  void trim_now_and_then() {
    if (seconds_since(trimmed_at_) < kIntervalSeconds) return;
    malloc_trim(0);
    trimmed_at_ = Clock::now();
  }

 private:
  static constexpr int kLargeBlockBytes = 8 << 20;
  static constexpr double kIntervalSeconds = 10;

  Clock::time_point trimmed_at_ = Clock::now();
};

// Keeps an eye on the engine while the main thread waits.
class Watch {
 public:
  explicit Watch(Server& server) : server_(server) {}

  // Or until the engine has failed.
  void wait_until(const std::function<bool()>& condition) {
    while (look() && !condition()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }

  bool failed() const { return stats_.failed; }
  bool busy() const { return stats_.step_seconds > 0; }
  void flush() { draft_log_.flush(stats_.drafts); }

 private:
  bool look() {
    const bool was_late = stats_.step_seconds > server_.step_timeout();
    stats_ = server_.engine().stats();
    draft_log_.update(stats_.drafts);
    if (server_.open_requests() == 0) heap_.trim_now_and_then();
    if (!was_late && stats_.step_seconds > server_.step_timeout()) {
      spdlog::warn("No step has ended for {} s (--step-timeout), so /health fails", server_.step_timeout());
    }
    if (stats_.step_seconds > kTimeoutsUntilGivingUp * server_.step_timeout()) give_up();
    return !failed();
  }

  // The engine's thread could never be joined.
  [[noreturn]] void give_up() {
    spdlog::error("Stopping, because no step has ended for {:.0f} s; if steps are so slow, raise --step-timeout",
                  stats_.step_seconds);
    server_.stop();
    std::_Exit(EXIT_FAILURE);
  }

  Server& server_;
  EngineStats stats_;
  DraftLog draft_log_;
  HeapTrimmer heap_;
};

void drain(Server& server, Watch& watch, double timeout) {
  server.drain();
  if (server.open_requests() == 0) return;
  spdlog::info("Waiting up to {} s for open requests: {}", timeout, server.open_requests());
  watch.wait_until(
      [&, start = Clock::now()] { return server.open_requests() == 0 || seconds_since(start) >= timeout; });
}

}  // namespace

int run_serve(const ServerOptions& options) {
  std::signal(SIGINT, on_signal);
  std::signal(SIGTERM, on_signal);
  std::signal(SIGPIPE, SIG_IGN);  // A closed log pipe must not end the service.

  const auto start = Clock::now();
  Server server(options);
  ready = true;
  spdlog::info("Ready in {:.1f} s, at http://{}", seconds_since(start), server.address());

  Watch watch(server);
  watch.wait_until([] { return stop_signal != 0; });
  if (stop_signal == SIGTERM) drain(server, watch, options.shutdown_timeout);
  server.stop();
  watch.wait_until([&] { return !watch.busy(); });
  if (watch.failed()) {
    spdlog::error("Stopping, because the engine has failed");
    return EXIT_FAILURE;
  }
  watch.flush();
  spdlog::info("Stopping");
  return EXIT_SUCCESS;
}

}  // namespace headrace
