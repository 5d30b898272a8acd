#include "backend/thread_ranks.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace headrace::testing {
namespace {

using enum CollectiveCall::Kind;

struct Letter {
  CollectiveCall call;
  std::vector<std::byte> bytes;
};

// Carries letters from rank to rank, in order.
class Post {
 public:
  explicit Post(int ranks) : has_ended_(ranks) {}

  void send(int from, int to, Letter letter) {
    const std::lock_guard lock(mutex_);
    boxes_[{from, to}].push_back(std::move(letter));
    changed_.notify_all();
  }

  Letter receive(int from, int to) {
    std::unique_lock lock(mutex_);
    std::deque<Letter>& box = boxes_[{from, to}];
    changed_.wait(lock, [&] { return !box.empty() || has_ended_[from] || failure_; });
    if (box.empty()) throw std::runtime_error("a rank waits for one that has ended");
    Letter letter = std::move(box.front());
    box.pop_front();
    return letter;
  }

  void end(int rank, const std::exception_ptr& failure) {
    const std::lock_guard lock(mutex_);
    has_ended_[rank] = true;
    if (!failure_) failure_ = failure;
    changed_.notify_all();
  }

  std::exception_ptr failure() const { return failure_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::deque<Letter>> boxes_;
  std::vector<bool> has_ended_;
  std::exception_ptr failure_;
};

class ThreadCollectives final : public Collectives {
 public:
  ThreadCollectives(const RankPlace& place, Post& post, Trace& trace) : place_(place), post_(post), trace_(trace) {}

  void all_reduce(Scope scope, std::span<float> values) override {
    std::ranges::copy(sum(kAllReduce, scope, values), values.begin());
  }

  void all_gather(Scope scope, std::span<const std::byte> own, std::span<std::byte> all) override {
    if (all.size() != own.size() * place_.size(scope)) throw std::runtime_error("a gather has the wrong size");
    auto next = all.begin();
    for (const Letter& letter : meet({kAllGather, scope, std::ssize(all)}, own)) {
      next = std::ranges::copy(letter.bytes, next).out;
    }
  }

  void reduce_scatter(Scope scope, std::span<const float> all, std::span<float> own) override {
    if (all.size() != own.size() * place_.size(scope)) throw std::runtime_error("a scatter has the wrong size");
    std::copy_n(&sum(kReduceScatter, scope, all)[place_.index(scope) * own.size()], own.size(), own.begin());
  }

 private:
  std::vector<float> sum(CollectiveCall::Kind kind, Scope scope, std::span<const float> values) {
    std::vector<float> sums(values.size());
    std::vector<float> part(values.size());
    for (const Letter& letter : meet({kind, scope, std::ssize(std::as_bytes(values))}, std::as_bytes(values))) {
      std::memcpy(part.data(), letter.bytes.data(), letter.bytes.size());
      std::ranges::transform(sums, part, sums.begin(), std::plus());
    }
    return sums;
  }

  // What each rank of the scope brought.
  std::vector<Letter> meet(const CollectiveCall& call, std::span<const std::byte> own) {
    trace_.push_back(call);
    std::vector<int> ranks;
    for (RankPlace other{place_.layout}; other.rank < place_.layout.ranks(); ++other.rank) {
      if (call.scope == Scope::kGroup && other.group() != place_.group()) continue;
      if (call.scope == Scope::kPeers && other.member() != place_.member()) continue;
      ranks.push_back(other.rank);
      post_.send(place_.rank, other.rank, {call, {own.begin(), own.end()}});
    }
    std::vector<Letter> letters;
    for (const int rank : ranks) {
      if (letters.emplace_back(post_.receive(rank, place_.rank)).call != call) {
        throw std::runtime_error("ranks meet with different calls");
      }
    }
    return letters;
  }

  RankPlace place_;
  Post& post_;
  Trace& trace_;
};

}  // namespace

std::vector<Trace> run_ranks(const RankLayout& layout, const std::function<void(RankPlace, Collectives&)>& body) {
  Post post(layout.ranks());
  std::vector<Trace> traces(layout.ranks());
  std::vector<std::jthread> threads;
  for (RankPlace place{layout}; place.rank < layout.ranks(); ++place.rank) {
    threads.emplace_back([&, place] {
      ThreadCollectives collectives(place, post, traces[place.rank]);
      try {
        body(place, collectives);
        post.end(place.rank, nullptr);
      } catch (...) {
        post.end(place.rank, std::current_exception());
      }
    });
  }
  threads.clear();
  if (post.failure()) std::rethrow_exception(post.failure());
  return traces;
}

}  // namespace headrace::testing
