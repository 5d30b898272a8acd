#include "grammar/time_guard.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "grammar/grammar_error.h"

namespace headrace {
namespace {

using std::chrono::nanoseconds;

// An output earns processor time with each token, and can save up so much.
constexpr std::chrono::milliseconds kEarnedPerToken{50};
constexpr std::chrono::milliseconds kMostSaved{500};
constexpr std::chrono::milliseconds kLongestWait{1000};  // By the clock, which a busy machine stretches.

// In the processor time of this thread.
nanoseconds time_of(const auto& work) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
  };
  const nanoseconds start = now();
  work();
  return now() - start;
}

[[noreturn]] void give_up() { throw GrammarError("takes too long to work out which tokens it allows"); }

class TimeGuard final : public Constraint {
 public:
  TimeGuard(std::shared_ptr<Constraint> inner, MaskTime mask_time) : inner_(std::move(inner)), mask_time_(mask_time) {}

  bool restricts() const override { return inner_ == nullptr || inner_->restricts(); }

  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) override {
    if (inner_ == nullptr) give_up();
    if (mask_time_ == MaskTime::kUnknown) return spend(fill_apart(drafts, masks) / (1 + std::ssize(drafts)));
    spend(time_of([&] { inner_->fill_masks(drafts, masks); }) / (1 + std::ssize(drafts)));
  }

  void advance(Token token) override {
    if (inner_ == nullptr) give_up();
    saved_ = std::min<nanoseconds>(saved_ + kEarnedPerToken, kMostSaved);
    spend(time_of([&] { inner_->advance(token); }));
  }

 private:
  void spend(nanoseconds time) {
    saved_ -= time;
    if (saved_ < nanoseconds(0)) give_up();
  }

  // The thread owns all that it uses, and the constraint comes back only if it finishes in time.
  nanoseconds fill_apart(std::span<const Token> drafts, std::span<uint32_t> masks) {
    std::shared_ptr<Constraint> inner = std::move(inner_);
    std::packaged_task task([inner, drafts = std::vector(drafts.begin(), drafts.end()), words = masks.size()] {
      std::vector<uint32_t> own(words);
      const nanoseconds time = time_of([&] { inner->fill_masks(drafts, own); });
      return std::pair(std::move(own), time);
    });
    auto result = task.get_future();
    std::thread(std::move(task)).detach();
    if (result.wait_for(kLongestWait) != std::future_status::ready) give_up();
    const auto [own, time] = result.get();
    std::ranges::copy(own, masks.begin());
    inner_ = std::move(inner);
    return time;
  }

  std::shared_ptr<Constraint> inner_;  // Null once it has been left behind.
  MaskTime mask_time_;
  nanoseconds saved_ = kMostSaved;
};

}  // namespace

std::shared_ptr<Constraint> guard_time(std::shared_ptr<Constraint> constraint, MaskTime mask_time) {
  return std::make_shared<TimeGuard>(std::move(constraint), mask_time);
}

}  // namespace headrace
