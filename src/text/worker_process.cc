#include "text/worker_process.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "core/spawn.h"

namespace headrace {
namespace {

constexpr std::chrono::milliseconds kPatience{100};  // About as long as a worker takes to start.

}  // namespace

WorkerProcess::WorkerProcess(std::vector<std::string> command) {
  const Child child = spawn(std::move(command));
  pid_ = child.pid;
  socket_ = child.socket;
}

WorkerProcess::~WorkerProcess() {
  ::close(socket_);
  ::kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

bool WorkerProcess::has_exited() const {
  pollfd request{.fd = socket_, .events = POLLRDHUP, .revents = 0};
  return ::poll(&request, 1, 0) > 0;
}

bool WorkerProcess::wait_until_ready(short events, Deadline deadline) const {
  pollfd request{.fd = socket_, .events = events, .revents = 0};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0) return false;
    if (::poll(&request, 1, static_cast<int>(left.count())) > 0) return true;
  }
}

std::optional<std::string> WorkerProcess::ask(std::string line, Deadline deadline) const {
  line += '\n';
  for (std::string_view rest = line; !rest.empty();) {
    if (!wait_until_ready(POLLOUT, deadline)) return std::nullopt;
    const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return std::nullopt;
    rest.remove_prefix(static_cast<size_t>(sent));
  }

  std::string answer;
  std::array<char, 128 << 10> buffer{};
  while (!answer.ends_with('\n')) {
    if (!wait_until_ready(POLLIN, deadline)) return std::nullopt;
    const ssize_t received = ::recv(socket_, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (received <= 0) return std::nullopt;
    answer.append(buffer.data(), static_cast<size_t>(received));
  }
  return answer;
}

std::unique_ptr<WorkerProcess> Workers::take() {
  std::unique_lock lock(mutex_);
  returned_.wait_for(lock, kPatience, [this] { return !idle_.empty() || leases_ == 0; });
  ++leases_;
  if (idle_.empty()) return nullptr;
  std::unique_ptr<WorkerProcess> worker = std::move(idle_.back());
  idle_.pop_back();
  return worker;
}

void Workers::give_back(std::unique_ptr<WorkerProcess> worker) {
  const std::scoped_lock lock(mutex_);
  --leases_;
  if (worker) idle_.push_back(std::move(worker));
  returned_.notify_one();
}

}  // namespace headrace
