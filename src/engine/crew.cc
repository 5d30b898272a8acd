#include "engine/crew.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int kMaxHelpers = 8;
constexpr int kTasksPerHelper = 2;  // Waking a thread costs about as much as a quick task.

}  // namespace

void Crew::run(int count, const std::function<void(int)>& task) {
  static const int available = std::min(kMaxHelpers, static_cast<int>(std::thread::hardware_concurrency()) / 2);
  const int helpers = std::min(available, (count - 1) / kTasksPerHelper);
  while (std::ssize(threads_) < helpers) threads_.emplace_back([this](const std::stop_token& stop) { help(stop); });

  std::unique_lock lock(mutex_);
  task_ = &task;
  unclaimed_ = unfinished_ = count;
  lock.unlock();
  for (int helper = 0; helper < helpers; ++helper) posted_.notify_one();
  lock.lock();
  work(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void Crew::help(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return unclaimed_ > 0; })) work(lock);
}

void Crew::work(std::unique_lock<std::mutex>& lock) {
  while (unclaimed_ > 0) {
    const int index = --unclaimed_;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace headrace
