#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

// A child process that is spoken to in lines, over its standard input and output. Destruction kills it.
class WorkerProcess {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  // Looks `command[0]` up on PATH. Throws a std::system_error if it cannot be run.
  explicit WorkerProcess(std::vector<std::string> command);
  ~WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  bool has_exited() const;

  // Sends a line and returns the one line that answers it, or nothing if the child exits or the deadline passes.
  std::optional<std::string> ask(std::string line, Deadline deadline) const;

 private:
  bool wait_until_ready(short events, Deadline deadline) const;

  int socket_ = -1;
  pid_t pid_ = 0;
};

}  // namespace headrace
