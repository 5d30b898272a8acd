// A few threads that help their caller through a loop.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

// Its threads start when they are first needed, and sleep between loops.
class Crew {
 public:
  // Calls `task` with each index below `count`, and returns when all calls have. It must not throw.
  void run(int count, const std::function<void(int)>& task);

 private:
  void help(const std::stop_token& stop);
  void work(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::condition_variable finished_;
  const std::function<void(int)>* task_ = nullptr;
  int unclaimed_ = 0;
  int unfinished_ = 0;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace headrace
