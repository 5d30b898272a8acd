#include "checkpoint/hub/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace headrace::hub {

using namespace std::chrono_literals;

std::string format_size(double bytes) {
  return bytes >= 1e9 ? fmt::format("{:.1f} GB", bytes / 1e9) : fmt::format("{:.1f} MB", bytes / 1e6);
}

ProgressBar::ProgressBar(std::string label, int64_t done, int64_t total)
    : label_(std::move(label)), done_(done), total_(total), is_terminal_(::isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (!is_shown_) return;
  draw();
  if (is_terminal_) std::fputc('\n', stderr);
}

void ProgressBar::advance(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  done_ += bytes;
  received_ += std::max<int64_t>(bytes, 0);
  if (Clock::now() < next_draw_) return;
  next_draw_ = Clock::now() + (is_terminal_ ? 100ms : 10s);
  draw();
}

void ProgressBar::draw() {
  constexpr size_t kWidth = 16;
  const double share = std::clamp(static_cast<double>(done_) / static_cast<double>(total_), 0.0, 1.0);
  const double rate = static_cast<double>(received_) / std::chrono::duration<double>(Clock::now() - start_).count();
  const std::string line =
      fmt::format("{} [{:<{}}] {:3.0f}% of {}, {}/s", label_, std::string(static_cast<size_t>(share * kWidth), '#'),
                  kWidth, 100 * share, format_size(static_cast<double>(total_)), format_size(rate));
  std::fputs((is_terminal_ ? "\r" + line + "\x1B[K" : line + "\n").c_str(), stderr);
  is_shown_ = true;
}

}  // namespace headrace::hub
