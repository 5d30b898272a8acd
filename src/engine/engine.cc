#include "engine/engine.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <future>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>

#include "engine/groups.h"
#include "engine/page_accesses.h"

namespace headrace {

// Other threads leave their wishes in a mailbox, which the engine's thread empties between steps.
class Engine::Loop {
 public:
  Loop(std::vector<std::unique_ptr<Backend>> backends, const BackendOptions& options, Listener listener,
       const Speculation& speculation, const Scheduling& scheduling)
      : listener_(std::move(listener)),
        groups_(std::move(backends), options, speculation, scheduling),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

  SequenceId submit(Generation generation) {
    const std::scoped_lock lock(mutex_);
    const SequenceId id{next_id_++};
    submitted_.emplace_back(id, std::move(generation));
    mail_arrived_.notify_one();
    return id;
  }

  void cancel(SequenceId id) {
    const std::scoped_lock lock(mutex_);
    cancelled_.push_back(id);
    mail_arrived_.notify_one();
  }

  void access(PageAccess access) {
    const std::scoped_lock lock(mutex_);
    asked_accesses_.push_back(std::move(access));
    mail_arrived_.notify_one();
  }

  void close(HandoverId handover, bool is_complete) {
    const std::scoped_lock lock(mutex_);
    closed_.emplace_back(handover, is_complete);
    mail_arrived_.notify_one();
  }

  void reset_prefix_cache() {
    const std::scoped_lock lock(mutex_);
    resets_cache_ = true;
    mail_arrived_.notify_one();
  }

  HardwareLimits measure_limits() {
    std::unique_lock lock(mutex_);
    std::future<HardwareLimits> limits = measurements_.emplace_back().get_future();
    mail_arrived_.notify_one();
    lock.unlock();
    return limits.get();
  }

  // These never change, so any thread may ask.
  int groups() const { return groups_.size(); }
  const Capacity& capacity() const { return groups_.capacity(); }

  EngineStats stats() const {
    const std::scoped_lock lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(submitted_.size());
    if (busy_since_) stats.step_seconds = std::chrono::duration<double>(Clock::now() - *busy_since_).count();
    return stats;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Measurements = std::vector<std::promise<HardwareLimits>>;

  void run(const std::stop_token& stop) {
    for (bool stopping = false; !stopping || has_work();) {
      stopping = stop.stop_requested();
      Measurements measurements = read_mail(stop);
      if (stopping) report(groups_.abandon());
      try {
        if (!failure_) advance(measurements);
      } catch (const std::exception& error) {
        spdlog::critical("The device failed, so no more requests can be served: {}", error.what());
        failure_ = std::current_exception();
      }
      if (failure_) {
        report(groups_.abandon());
        for (auto& measurement : measurements) measurement.set_exception(failure_);
      }
    }
  }

  bool has_work() const { return !failure_ && (!accesses_.empty() || !(groups_.idle() || awaits_mail_)); }

  bool has_mail() const {
    return !submitted_.empty() || !cancelled_.empty() || !asked_accesses_.empty() || !closed_.empty() ||
           !measurements_.empty() || resets_cache_;
  }

  // Sleeps while there is no work.
  Measurements read_mail(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!has_work()) mail_arrived_.wait(lock, stop, [&] { return has_mail(); });
    awaits_mail_ = false;
    for (auto& [id, generation] : submitted_) groups_.add(id, std::move(generation));
    for (const SequenceId id : cancelled_) groups_.cancel(id);
    for (PageAccess& access : asked_accesses_) accesses_.add(std::move(access));
    for (const auto& [handover, is_complete] : closed_) groups_.close_handover(handover, is_complete);
    if (std::exchange(resets_cache_, false)) groups_.clear_cache();
    submitted_.clear();
    cancelled_.clear();
    asked_accesses_.clear();
    closed_.clear();
    update_stats();
    return std::exchange(measurements_, {});
  }

  void advance(Measurements& measurements) {
    for (; !measurements.empty(); measurements.pop_back()) {
      while (groups_.in_flight()) report(groups_.collect_step());
      measurements.back().set_value(groups_.measure_limits());
    }
    if (!accesses_.empty()) {
      const Clock::time_point start = Clock::now();
      while (groups_.in_flight()) report(groups_.collect_step());
      accesses_.take_turn(groups_, Clock::now() - start);
    }
    groups_.launch_steps();
    awaits_mail_ = !groups_.in_flight() && !groups_.awaits_masks();
    publish_stats();
    if (groups_.in_flight()) report(groups_.collect_step());
  }

  // The statistics go first, so that whoever has heard of a token finds it counted.
  void report(std::vector<Progress> news) {
    publish_stats();
    if (!news.empty()) listener_(std::move(news));
  }

  void publish_stats() {
    const std::scoped_lock lock(mutex_);
    update_stats();
  }

  void update_stats() {
    const int64_t earlier_steps = std::exchange(stats_, groups_.stats()).steps;
    stats_.failed = failure_ != nullptr;
    if (!busy_since_ || stats_.steps > earlier_steps) busy_since_ = Clock::now();
    if (!has_work()) busy_since_.reset();
  }

  const Listener listener_;

  // Only the engine's thread uses these.
  Groups groups_;
  PageAccesses accesses_;
  bool awaits_mail_ = false;  // Any sequences wait for an import, or for the pages of an export.
  std::exception_ptr failure_;

  // The mailbox and the statistics, under the mutex.
  mutable std::mutex mutex_;
  std::condition_variable_any mail_arrived_;
  uint64_t next_id_ = 0;
  std::vector<std::pair<SequenceId, Generation>> submitted_;
  std::vector<SequenceId> cancelled_;
  std::vector<PageAccess> asked_accesses_;
  std::vector<std::pair<HandoverId, bool>> closed_;
  Measurements measurements_;
  bool resets_cache_ = false;
  EngineStats stats_;
  std::optional<Clock::time_point> busy_since_;

  std::jthread thread_;  // Last, so that it starts after the rest exists and is joined before the rest is destroyed.
};

Engine::Engine(std::vector<std::unique_ptr<Backend>> backends, const BackendOptions& options, Listener listener,
               const Speculation& speculation, const Scheduling& scheduling)
    : speculation_(speculation),
      loop_(std::make_unique<Loop>(std::move(backends), options, std::move(listener), speculation, scheduling)) {}

Engine::~Engine() = default;

SequenceId Engine::submit(Generation generation) { return loop_->submit(std::move(generation)); }
void Engine::cancel(SequenceId sequence) { loop_->cancel(sequence); }
void Engine::reset_prefix_cache() { loop_->reset_prefix_cache(); }
void Engine::access(PageAccess access) { loop_->access(std::move(access)); }
void Engine::close(HandoverId handover, bool is_complete) { loop_->close(handover, is_complete); }
int Engine::groups() const { return loop_->groups(); }
const Capacity& Engine::capacity() const { return loop_->capacity(); }
EngineStats Engine::stats() const { return loop_->stats(); }
HardwareLimits Engine::measure_limits() { return loop_->measure_limits(); }

}  // namespace headrace
