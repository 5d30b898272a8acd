#include "transfer/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

namespace headrace::transfer {
namespace {

uint32_t ip_of(const sockaddr* address) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
}

}  // namespace

std::string Address::host() const {
  return fmt::format("{}.{}.{}.{}", ip >> 24, ip >> 16 & 0xFF, ip >> 8 & 0xFF, ip & 0xFF);
}

std::string Address::text() const { return fmt::format("{}:{}", host(), port); }

bool AddressRange::contains(const Address& address) const {
  return address.port == first.port && uint64_t{address.ip ^ first.ip} >> (32 - prefix_bits) == 0;
}

std::optional<uint32_t> parse_ip(std::string_view text) {
  in_addr address{};
  if (text.contains('\0') || inet_pton(AF_INET, std::string(text).c_str(), &address) != 1) {
    return std::nullopt;
  }
  return ntohl(address.s_addr);
}

std::vector<uint32_t> resolve(const std::string& host) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  std::vector<uint32_t> ips;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) ips.push_back(ip_of(entry->ai_addr));
  freeaddrinfo(found);
  return ips;
}

std::optional<std::string> interface_of(uint32_t ip) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return std::nullopt;
  std::optional<std::string> name;
  for (const ifaddrs* entry = all; entry != nullptr && !name; entry = entry->ifa_next) {
    const sockaddr* address = entry->ifa_addr;
    if (address == nullptr || address->sa_family != AF_INET || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    if (ip_of(address) == ip) name = entry->ifa_name;
  }
  freeifaddrs(all);
  return name;
}

}  // namespace headrace::transfer
