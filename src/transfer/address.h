// IPv4 addresses.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::transfer {

struct Address {
  uint32_t ip = 0;  // In the host's byte order.
  uint16_t port = 0;

  bool is_loopback() const { return ip >> 24 == 127; }
  std::string host() const;
  std::string text() const;  // HOST:PORT
  auto operator<=>(const Address&) const = default;
};

// One port of the hosts in a network.
struct AddressRange {
  Address first;
  int prefix_bits = 32;

  bool contains(const Address& address) const;
};

// Takes only four decimal numbers, so it asks no name server.
std::optional<uint32_t> parse_ip(std::string_view text);

// Of a name or a number. There are none if it is unknown.
std::vector<uint32_t> resolve(const std::string& host);

// The running network interface that has the address.
std::optional<std::string> interface_of(uint32_t ip);

}  // namespace headrace::transfer
