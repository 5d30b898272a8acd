#include "cli/bench_window.h"

#include <utility>

namespace headrace {

DecodeWindow::DecodeWindow(size_t streams, int length) : streams_(streams), length_(length) {}

void DecodeWindow::record(const StreamEvent& event) {
  if (has_closed()) return;
  one_ended_ = event.is_last;
  Stream& stream = streams_[event.stream];
  if (!std::exchange(stream.has_started, true)) ++started_;
  if (!has_opened()) return;

  // Chunks that were read together have one time, and only the last of them tells how far the stream was by then.
  if (!stream.first || stream.first->elapsed == event.elapsed) stream.first = event;
  stream.last = event;
  if (event.tokens - stream.first->tokens >= length_ && !std::exchange(stream.is_filled, true)) ++filled_;
}

std::optional<double> DecodeWindow::tokens_per_second() const {
  double rate = 0;
  for (const Stream& stream : streams_) {
    if (!stream.first || stream.last.elapsed == stream.first->elapsed) return std::nullopt;
    rate += (stream.last.tokens - stream.first->tokens) / (stream.last.elapsed - stream.first->elapsed).count();
  }
  return rate;
}

double DecodeWindow::mean_generated() const {
  double sum = 0;
  for (const Stream& stream : streams_) sum += (stream.first.value_or(stream.last).tokens + stream.last.tokens) / 2.0;
  return sum / static_cast<double>(streams_.size());
}

}  // namespace headrace
