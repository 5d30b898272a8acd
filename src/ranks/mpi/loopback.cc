// Preloaded into the mpirun that starts ranks on this host. Open MPI listens for its daemons on every interface, with
// no password and no setting against it. There are none on one host, so this moves such a socket to the loopback.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

extern "C" __attribute__((visibility("default"))) int bind(int fd, const sockaddr* addr, socklen_t len) noexcept {
  const auto bind_to = [&](const void* target) { return static_cast<int>(syscall(SYS_bind, fd, target, len)); };
  if (addr->sa_family == AF_INET && len == sizeof(sockaddr_in)) {
    sockaddr_in local{};
    std::memcpy(&local, addr, len);
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(&local);
  }
  if (addr->sa_family == AF_INET6 && len == sizeof(sockaddr_in6)) {
    sockaddr_in6 local{};
    std::memcpy(&local, addr, len);
    local.sin6_addr = in6addr_loopback;
    return bind_to(&local);
  }
  return bind_to(addr);
}
