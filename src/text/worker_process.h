#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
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

// A worker does one thing at a time. A caller that finds them all busy for a while starts another, so there are never
// more workers than calling threads.
class Workers {
 public:
  // One worker, which goes back when the lease ends unless it was reset.
  class Lease {
   public:
    explicit Lease(Workers& owner) : worker(owner.take()), owner_(owner) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { owner_.give_back(std::move(worker)); }

    std::unique_ptr<WorkerProcess> worker;  // Null if the caller has to start it.

   private:
    Workers& owner_;
  };

 private:
  std::unique_ptr<WorkerProcess> take();
  void give_back(std::unique_ptr<WorkerProcess> worker);

  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<WorkerProcess>> idle_;
  int leases_ = 0;
};

}  // namespace headrace
