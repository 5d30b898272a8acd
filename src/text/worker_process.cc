#include "text/worker_process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

namespace headrace {
namespace {

constexpr std::chrono::milliseconds kPatience{100};  // About as long as a worker takes to start.

// Returns 0 or the error's number.
int spawn(std::vector<std::string>& command, int socket, pid_t& pid) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& argument : command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, socket, STDOUT_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);  // It must not keep a client's socket open.

  // In a group of its own, the child does not get the terminal's Ctrl-C; it ends when its input does.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  const int error = posix_spawnp(&pid, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

WorkerProcess::WorkerProcess(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  socket_ = ends[0];
  const int error = spawn(command, ends[1], pid_);
  ::close(ends[1]);
  if (error != 0) {
    ::close(socket_);
    throw std::system_error(error, std::generic_category());
  }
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
