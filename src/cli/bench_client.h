// The HTTP client of `headrace bench`: many streamed completions at once, on the calling thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace headrace {

struct StreamEvent {
  size_t stream = 0;
  std::chrono::duration<double> elapsed{};  // Since the first connection was opened.
  int tokens = 0;                           // That the stream has had so far.
  bool is_last = false;
};

// Posts each body to /v1/completions on a loopback port. The bodies must ask for a stream with continuous usage.
// Reports every chunk until `on_event` returns false, which hangs up on all streams, or until all have ended.
// Throws a SetupError with the server's message if a request fails.
void stream_completions(uint16_t port, const std::vector<std::string>& bodies,
                        const std::function<bool(const StreamEvent&)>& on_event);

}  // namespace headrace
