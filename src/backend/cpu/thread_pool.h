#pragma once

#include <atomic>
#include <thread>
#include <vector>

namespace headrace::cpu {

// Runs loops whose iterations take microseconds. Threads spin briefly between loops and then sleep. A loop waits for
// its tasks and not for the threads, so one that the system has not scheduled holds nothing up.
class ThreadPool {
 public:
  // The caller of `run` counts as one of the threads. Throws a SetupError if the system refuses one.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls `task(index, thread)` for each index below `count`, and returns when all have ended. Tasks must not throw.
  // Only one loop may run at a time.
  template <typename Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    run({count, &task,
         [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); }});
  }

 private:
  struct Loop {
    int count;
    const void* task;
    void (*call)(const void* task, int index, int thread);
  };

  ThreadPool() = default;

  void run(const Loop& loop);
  void take_tasks(int thread);
  void help(int thread);

  Loop loop_{};  // Read only by a thread that holds one of its tasks.
  alignas(64) std::atomic<int> untaken_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<unsigned> generation_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::jthread> helpers_;
};

}  // namespace headrace::cpu
