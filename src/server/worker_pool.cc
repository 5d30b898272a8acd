#include "server/worker_pool.h"

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <utility>

namespace headrace {

// Enough that short requests pass a few long ones, and few enough to leave the engine its cores.
constexpr size_t kThreads = 4;

struct WorkerPool::Threads {
  boost::asio::thread_pool pool{kThreads};
};

WorkerPool::WorkerPool() : threads_(std::make_unique<Threads>()) {}

WorkerPool::~WorkerPool() = default;

void WorkerPool::post(std::function<void()> task) { boost::asio::post(threads_->pool, std::move(task)); }

}  // namespace headrace
