// HTTP/1.1 on one thread, the network thread. It knows nothing of the API.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/memory_budget.h"

namespace headrace {

struct HttpLimits {
  uint32_t header_bytes = 64 << 10;
  size_t body_bytes = size_t{32} << 20;
  size_t unsent_bytes = size_t{64} << 20;  // A stream whose reader falls further behind is dropped.
  size_t total_bytes = size_t{4} << 30;    // Of all bodies and unsent responses, and of what the handler adds.
  size_t connections = 16384;              // At this limit, an idle one is closed or the newcomer gets a 503.
  std::chrono::milliseconds idle_grace = std::chrono::seconds(1);  // Until then, its request may be on its way.
  // How long a client has for the next header and again for the body, and how long it may read nothing of a response.
  std::chrono::milliseconds read_time = std::chrono::minutes(10);
  std::chrono::milliseconds write_time = std::chrono::minutes(1);
  std::chrono::milliseconds heartbeat_time = std::chrono::seconds(5);
};

struct HttpRequest {
  std::string method;               // HEAD arrives as GET.
  std::string path;                 // Without the query.
  std::string request_id;           // The response carries it.
  bool has_own_id = false;          // If not, it is random.
  std::array<std::string, 2> keys;  // The bearer token, and x-api-key.
  std::string group;                // X-data-parallel-rank.
  std::string body;
  std::shared_ptr<MemoryBudget::Share> body_share;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string_view content_type = "application/json";
};

class HttpConnection;

// The way back to one request's client. Use it on the network thread, and not after the response has ended.
// Once the client has gone, calls do nothing.
class Exchange {
 public:
  explicit Exchange(std::weak_ptr<HttpConnection> connection) : connection_(std::move(connection)) {}

  // The connection keeps `work` alive until it gets other work, the response ends or the client goes.
  void own(std::shared_ptr<void> work) const;

  // A response that the memory budget cannot hold becomes a 503.
  void respond(const HttpResponse& response) const;

  // Server-sent events. No call waits for the client. A `heartbeat` is sent at intervals until the stream ends.
  void begin_stream(std::string_view heartbeat = {}) const;
  void stream(std::string_view events) const;
  void end_stream() const;

 private:
  std::weak_ptr<HttpConnection> connection_;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read. A response refuses it, and closes the connection.
  virtual std::optional<HttpResponse> screen(const HttpRequest& /*head*/) const { return std::nullopt; }

  virtual void handle(HttpRequest request, Exchange exchange) = 0;

  // The answer to bytes that are not HTTP, or that pass a limit. The path is empty if it is not known.
  virtual HttpResponse refusal(std::string_view path, int status, const std::string& message) const = 0;

  // The last chance to end open responses.
  virtual void on_stop() = 0;
};

class HttpServer {
 public:
  // Listens at once, and early clients wait in the backlog. Throws a SetupError if the address cannot be had.
  HttpServer(const std::string& host, uint16_t port, const HttpLimits& limits = {});
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  uint16_t port() const;
  std::string address() const;
  MemoryBudget& budget();

  // Starts the network thread. `handler` must live until stop returns.
  void start(HttpHandler& handler);

  // From now on no connection is kept alive. It is for the handler to refuse new requests. These three are thread-safe.
  void drain();
  bool draining() const;
  int open_requests() const;  // Whose header has passed, and whose response has not fully left.

  // Gives responses that have ended a moment to leave, closes every connection and joins the thread.
  void stop();

  // Runs `task` on the network thread, or never if that has stopped. Thread-safe.
  void post(std::function<void()> task);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace headrace
