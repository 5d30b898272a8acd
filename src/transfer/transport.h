// The seam to UCX, which is a plug-in so that a server that transfers nothing needs no library.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "transfer/address.h"

namespace headrace::transfer {

using Bytes = std::vector<std::byte>;

// Never used again.
enum class Connection : uint64_t {};

struct Message {
  enum class Kind : uint64_t { kRequest, kAnswer, kRefusal };

  Kind kind{};
  uint64_t call = 0;  // Pairs a request with its answer or refusal.
  Bytes body;
};

// The connection is closed.
struct Loss {
  std::string cause;
};

struct Event {
  Connection connection{};
  std::variant<Message, Loss> what;
};

// One thread at a time calls it, and only poll() waits.
class Transport {
 public:
  virtual ~Transport() = default;

  // Accepts every connection, and returns the port. Throws a SetupError.
  virtual uint16_t listen(const Address& address) = 0;

  // It takes messages at once. A failure comes as a Loss.
  virtual Connection connect(const Address& address) = 0;

  // These do nothing if the connection is closed. Closing drops what is on its way.
  virtual void send(Connection connection, Message message) = 0;
  virtual void close(Connection connection) = 0;

  // Messages move only while this is being called. It may return early with nothing.
  virtual std::vector<Event> poll(std::chrono::milliseconds longest) = 0;

  // Ends the present or the next poll. Any thread may call it.
  virtual void wake() = 0;
};

// The plug-in's `extern "C"` function of this name keeps to one network interface, unless UCX_NET_DEVICES is set.
inline constexpr const char* kOpenSymbol = "headrace_open_transport";
using Open = void(const std::string& interface, std::unique_ptr<Transport>& transport);

// Changes the environment, so no other thread may run yet. Throws a SetupError.
std::unique_ptr<Transport> open_transport(const Address& own);

}  // namespace headrace::transfer
