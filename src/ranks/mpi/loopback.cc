// Preloaded into the mpirun that starts ranks on this host. Open MPI listens for its daemons on every interface, with
// no password and no setting against it. There are none on one host, so this moves such a socket to the loopback.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

extern "C" __attribute__((visibility("default"))) int bind(int socket, const sockaddr* address,
                                                           socklen_t length) noexcept {
  const auto bind_to = [&](const void* target) { return static_cast<int>(syscall(SYS_bind, socket, target, length)); };
  if (address->sa_family == AF_INET && length == sizeof(sockaddr_in)) {
    sockaddr_in local{};
    std::memcpy(&local, address, length);
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(&local);
  }
  if (address->sa_family == AF_INET6 && length == sizeof(sockaddr_in6)) {
    sockaddr_in6 local{};
    std::memcpy(&local, address, length);
    local.sin6_addr = in6addr_loopback;
    return bind_to(&local);
  }
  return bind_to(address);
}
