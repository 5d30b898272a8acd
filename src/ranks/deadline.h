#pragma once

#include <spdlog/spdlog.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

namespace headrace::ranks {

using Seconds = std::chrono::duration<double>;

// Sleeps, and returns false if it was told to stop.
inline bool sleep_for(const std::stop_token& stop, Seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
}

// Unless it is destroyed in time, it logs the complaint and exits with status 1. MPI's own waits have no end.
class Deadline {
 public:
  Deadline(Seconds time, std::string complaint)
      : thread_([time, complaint = std::move(complaint)](const std::stop_token& stop) {
          if (!sleep_for(stop, time)) return;
          spdlog::error("{}", complaint);
          std::_Exit(EXIT_FAILURE);
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace headrace::ranks
