#pragma once

#include <functional>
#include <memory>

namespace headrace {

// Threads for work that would hold up the network thread.
class WorkerPool {
 public:
  WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  // Waits for the tasks that have started, and drops the rest.
  ~WorkerPool();

  // Thread-safe. The task must not throw.
  void post(std::function<void()> task);

 private:
  struct Threads;
  std::unique_ptr<Threads> threads_;
};

}  // namespace headrace
