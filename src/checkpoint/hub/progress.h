#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace headrace::hub {

// A download's progress on stderr: a bar on a terminal, and a line now and then elsewhere. Thread-safe.
// A download that ends within a moment shows nothing.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t done, int64_t total);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Negative when a file has to start again.
  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void draw();

  std::mutex mutex_;
  std::string label_;
  int64_t done_;
  int64_t total_;
  int64_t received_ = 0;
  bool is_terminal_;
  bool is_shown_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_ + std::chrono::milliseconds(300);
};

// As in "269.1 MB".
std::string format_size(double bytes);

}  // namespace headrace::hub
