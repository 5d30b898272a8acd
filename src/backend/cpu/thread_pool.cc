#include "backend/cpu/thread_pool.h"

#include <fmt/format.h>
#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>

#include "core/error.h"

namespace headrace::cpu {
namespace {

// Longer than the gaps within a step, and short beside a time slice.
constexpr std::chrono::microseconds kSpinTime{100};

template <typename T, typename Predicate>
T wait_until(const std::atomic<T>& word, Predicate is_ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (T value = word.load();; value = word.load()) {
    if (is_ready(value)) return value;
    if (std::chrono::steady_clock::now() < deadline) {
      hwy::Pause();
    } else {
      word.wait(value);
    }
  }
}

}  // namespace

// Delegating makes the destructor run if this throws, and so stops the threads that have started.
ThreadPool::ThreadPool(int threads) : ThreadPool() {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
  } catch (const std::system_error& error) {
    throw SetupError(fmt::format("cannot start {} threads: {}; set OMP_NUM_THREADS lower", threads, error.what()));
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
}

void ThreadPool::run(const Loop& loop) {
  loop_ = loop;
  unfinished_ = loop.count;
  untaken_ = loop.count;
  ++generation_;
  generation_.notify_all();
  take_tasks(0);
  wait_until(unfinished_, [](int tasks) { return tasks == 0; });
}

void ThreadPool::take_tasks(int thread) {
  for (int left = untaken_--; left > 0; left = untaken_--) {
    loop_.call(loop_.task, loop_.count - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

void ThreadPool::help(int thread) {
  for (unsigned seen = 0; !stopping_;) {
    seen = wait_until(generation_, [seen](unsigned generation) { return generation != seen; });
    take_tasks(thread);
  }
}

}  // namespace headrace::cpu
