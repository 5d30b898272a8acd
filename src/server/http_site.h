// The connections of one HttpServer, and what they have in common. Only http.cc and http_site.cc include this.
#pragma once

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <cstddef>
#include <memory>
#include <unordered_set>

#include "server/http.h"

namespace headrace {

struct HttpSite {
  // Past the limit, so many more connections get a moment in which to be refused, or to ask for /health.
  static constexpr size_t kSpareConnections = 64;

  bool has_room() const { return connections.size() < limits.connections + kSpareConnections; }

  // At the limit, the connection that has been idle for longest makes way.
  void admit(boost::asio::ip::tcp::socket socket);

  void close_once_sent() const;
  void close() const;

  HttpLimits limits;
  MemoryBudget& budget;
  HttpHandler* handler = nullptr;
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
  size_t spares = 0;  // Among those.
  std::atomic<bool> draining = false;
  std::atomic<int> open_requests = 0;  // From the end of the header to the end of the response.
};

}  // namespace headrace
