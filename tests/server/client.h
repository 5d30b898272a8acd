#pragma once

#include <arpa/inet.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>

namespace headrace {

// One blocking connection to a server on this machine.
class Client {
 public:
  explicit Client(uint16_t port) {
    const timeval patience{.tv_sec = 30};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  const Client& send(std::string_view bytes) const {
    EXPECT_EQ(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
    return *this;
  }

  // `target` is the method and the path.
  const Client& request(std::string_view target, std::string_view body = "") const {
    return send(
        fmt::format("{} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{}", target, body.size(), body));
  }

  bool has_input() const {
    pollfd request{.fd = socket_, .events = POLLIN};
    return poll(&request, 1, 0) > 0;
  }

  std::string read_to_end() const {
    std::string bytes;
    std::array<char, 4096> buffer{};
    ssize_t size = 0;
    while ((size = recv(socket_, buffer.data(), buffer.size(), 0)) > 0) bytes.append(buffer.data(), size);
    EXPECT_FALSE(size < 0 && errno == EAGAIN) << "the server kept the connection open";
    return bytes;
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

}  // namespace headrace
