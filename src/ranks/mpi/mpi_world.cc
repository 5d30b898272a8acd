// Only MPI's non-blocking calls are used, because the others spin, and would keep a second thread out.
#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <list>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

#include "core/error.h"
#include "ranks/world.h"

namespace headrace::ranks {
namespace {

using Clock = std::chrono::steady_clock;

// A wait spins at first, and then naps for a share of its length so far. Naps thus add no more than that share.
constexpr std::chrono::microseconds kSpinTime{50};
constexpr std::chrono::milliseconds kLongestNap{2};
constexpr int kNapsInWait = 16;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error(fmt::format("MPI failed: {}", text.data()));
}

int count_of(const auto& values) {
  if (values.size() > INT_MAX) throw std::length_error("a message is too long for MPI; lower --max-num-batched-tokens");
  return static_cast<int>(values.size());
}

bool is_done(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

void wait_until(const auto& condition) {
  for (const auto start = Clock::now(); !condition();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > kSpinTime) std::this_thread::sleep_for(std::min<Clock::duration>(waited / kNapsInWait, kLongestNap));
  }
}

class MpiWorld final : public World {
 public:
  MpiWorld() {
    int level = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    if (level < MPI_THREAD_SERIALIZED) throw SetupError("This MPI was built without support for threads.");
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
    check(MPI_Comm_size(MPI_COMM_WORLD, &size_));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  HostShare arrange(const RankLayout& layout) override {
    const std::scoped_lock lock(mutex_);
    const RankPlace place{layout, rank_};
    check(MPI_Comm_split(MPI_COMM_WORLD, place.group(), rank_, &group_));
    check(MPI_Comm_split(MPI_COMM_WORLD, place.member(), rank_, &peers_));
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host));
    HostShare share;
    check(MPI_Comm_size(host, &share.ranks));
    check(MPI_Comm_rank(host, &share.index));
    check(MPI_Comm_free(&host));
    return share;
  }

  void all_reduce(Scope scope, std::span<float> values) override {
    complete([&](MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, values.data(), count_of(values), MPI_FLOAT, MPI_SUM, among(scope), request);
    });
  }

  void all_gather(Scope scope, std::span<const std::byte> own, std::span<std::byte> all) override {
    const int count = count_of(own);
    complete([&](MPI_Request* request) {
      return MPI_Iallgather(own.data(), count, MPI_BYTE, all.data(), count, MPI_BYTE, among(scope), request);
    });
  }

  void reduce_scatter(Scope scope, std::span<const float> all, std::span<float> own) override {
    const int count = count_of(own);
    complete([&](MPI_Request* request) {
      return MPI_Ireduce_scatter_block(all.data(), own.data(), count, MPI_FLOAT, MPI_SUM, among(scope), request);
    });
  }

  void post(int rank, Channel channel, std::shared_ptr<const Bytes> message) override {
    const std::scoped_lock lock(mutex_);
    forget_sent();
    Parcel& parcel = posted_.emplace_back(Parcel{.channel = channel, .message = std::move(message)});
    check(MPI_Isend(parcel.message->data(), count_of(*parcel.message), MPI_BYTE, rank, static_cast<int>(channel),
                    MPI_COMM_WORLD, &parcel.request));
  }

  void flush(Channel channel) override {
    wait_until([&] {
      const std::scoped_lock lock(mutex_);
      forget_sent();
      return !std::ranges::contains(posted_, channel, &Parcel::channel);
    });
  }

  Bytes receive(int rank, Channel channel) override {
    std::optional<Bytes> message;
    wait_until([&] { return (message = try_receive(rank, channel)).has_value(); });
    return std::move(*message);
  }

  std::optional<Bytes> try_receive(int rank, Channel channel) override {
    MPI_Message handle = MPI_MESSAGE_NULL;
    int count = 0;
    {
      const std::scoped_lock lock(mutex_);
      int found = 0;
      MPI_Status status;
      // The first probe may only take in what has arrived.
      for (int probe = 0; probe < 2 && found == 0; ++probe) {
        check(MPI_Improbe(rank, static_cast<int>(channel), MPI_COMM_WORLD, &found, &handle, &status));
      }
      if (found == 0) return std::nullopt;
      check(MPI_Get_count(&status, MPI_BYTE, &count));
    }
    Bytes message(count);
    complete([&](MPI_Request* request) { return MPI_Imrecv(message.data(), count, MPI_BYTE, &handle, request); });
    return message;
  }

  void leave() override { check(MPI_Finalize()); }

 private:
  struct Parcel {
    Channel channel;
    std::shared_ptr<const Bytes> message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm among(Scope scope) const {
    return scope == Scope::kGroup ? group_ : scope == Scope::kPeers ? peers_ : MPI_COMM_WORLD;
  }

  void forget_sent() {
    posted_.remove_if([](Parcel& parcel) { return is_done(parcel.request); });
  }

  void complete(const auto& start) {
    MPI_Request request = MPI_REQUEST_NULL;
    {
      const std::scoped_lock lock(mutex_);
      check(start(&request));
    }
    wait_until([&] {
      const std::scoped_lock lock(mutex_);
      return is_done(request);
    });
  }

  int rank_ = 0;
  int size_ = 0;
  std::mutex mutex_;  // Around every call of MPI.
  MPI_Comm group_ = MPI_COMM_NULL;
  MPI_Comm peers_ = MPI_COMM_NULL;
  std::list<Parcel> posted_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void headrace_join_world(std::unique_ptr<World>& world) {
  world = std::make_unique<MpiWorld>();
}

}  // namespace headrace::ranks
