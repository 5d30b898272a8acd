// How `bench` and `chat` talk to the server in their own process: many streams at once, on the calling thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

struct StreamEvent {
  size_t stream = 0;
  std::chrono::duration<double> elapsed{};  // Since the first connection was opened.
  int tokens = 0;                           // That the stream has had so far.
  bool is_last = false;
  bool is_cut = false;    // It ends at the length limit.
  std::string reasoning;  // These two are what a chat's chunk adds.
  std::string content;
};

struct LocalRoute {
  uint16_t port = 0;
  std::string_view path = "/v1/completions";
  std::string api_key;
};

// Posts each body to a route on the loopback address. The bodies must ask for a stream with continuous usage.
// Reports every chunk until `on_event` returns false, which hangs up on all streams, or until all have ended.
// Setting `*interrupted` hangs up too. Throws a RequestError with the server's message if a request fails.
void stream_completions(const LocalRoute& route, const std::vector<std::string>& bodies,
                        const std::function<bool(const StreamEvent&)>& on_event,
                        const std::atomic<bool>* interrupted = nullptr);

}  // namespace headrace
