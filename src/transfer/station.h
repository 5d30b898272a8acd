// What exports and imports share. They live on one thread, the transfer thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "transfer/options.h"
#include "transfer/page_codec.h"
#include "transfer/transport.h"

namespace headrace::transfer {

using Clock = std::chrono::steady_clock;

// Other threads' way to the transfer thread. It outlives that thread, and then drops what it gets.
class Mailbox {
 public:
  using Task = std::function<void()>;

  explicit Mailbox(Transport& transport) : transport_(&transport) {}

  void post(Task task) {
    const std::scoped_lock lock(mutex_);
    if (transport_ == nullptr) return;
    tasks_.push_back(std::move(task));
    transport_->wake();
  }

  std::vector<Task> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(tasks_, {});
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    transport_ = nullptr;
  }

 private:
  std::mutex mutex_;
  Transport* transport_;
  std::vector<Task> tasks_;
};

struct Station {
  using Done = std::function<void(std::optional<Bytes>)>;

  // Has the engine read or write a piece's pages. `done` runs on the transfer thread.
  void access(const Handover& handover, const Piece& piece, Bytes pages, Done done) const {
    engine.access({handover.id, codec.pages_of(piece, handover), std::move(pages),
                   [mailbox = mailbox, done = std::move(done)](std::optional<Bytes> bytes) {
                     mailbox->post([done, bytes = std::move(bytes)]() mutable { done(std::move(bytes)); });
                   }});
  }

  // Any thread may ask for the statistics.
  void count(int64_t Stats::* figure, int64_t change) {
    const std::scoped_lock lock(stats_mutex);
    stats.*figure += change;
  }

  const Options options;
  const std::string model;  // Its identity.
  const PageCodec codec;
  Engine& engine;
  Transport& transport;
  const std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>(transport);
  mutable std::mutex stats_mutex;
  Stats stats;
};

}  // namespace headrace::transfer
