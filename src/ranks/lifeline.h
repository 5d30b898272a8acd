#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "ranks/deadline.h"
#include "ranks/launcher.h"
#include "ranks/world.h"

namespace headrace::ranks {

// Ends all ranks when one fails or falls silent. The leader and each other rank exchange beats on a thread of their
// own, since the thread that does the work may be stuck in a collective that nothing can interrupt. For the same
// reason a failure unwinds nothing: the leader logs it, and each process exits with status 1.
class Lifeline {
 public:
  // A leader that has started the other ranks gives its launcher.
  Lifeline(World& world, Seconds timeout, Launcher* launcher = nullptr);

  // The leader's last words, which get the cause. It may be empty.
  void on_failure(std::function<void(const std::string&)> farewell);

  // Runs `work`, and fails if that throws.
  auto guard(const auto& work) -> decltype(work()) {
    try {
      return work();
    } catch (const std::exception& error) {
      report(error.what());
    }
  }

  // For a leader that gives up, and says why by itself.
  void dismiss();

  // Stops the beats, and leaves the world together with the other ranks.
  void leave();

 private:
  struct Peer {
    int rank;
    Seconds silence{};
  };

  void watch(const std::stop_token& stop);
  void listen(Peer& peer);
  void signal(const std::optional<std::string>& alarm);
  void stop();
  [[noreturn]] void report(const std::string& error);
  [[noreturn]] void fail(const std::string& cause);

  World& world_;
  Seconds timeout_;
  Launcher* launcher_;
  std::vector<Peer> peers_;
  std::mutex mutex_;  // Whoever fails first keeps it.
  std::function<void(const std::string&)> farewell_;
  std::jthread thread_;
};

}  // namespace headrace::ranks
