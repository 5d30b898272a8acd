// Stands in for NCCL among threads of one process, because real ranks on one GPU wait for a time slice at every hop.
// Each call passes through the host and waits for its result, so it cannot be captured in a graph.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "backend/cuda/ranks/nccl.h"

using headrace::cuda::Nccl;

namespace {

using Floats = std::vector<float>;

constexpr Nccl::Result kFailed{1};

// Where the ranks of one communicator leave what they bring to a call.
class Meeting {
 public:
  explicit Meeting(int ranks) : arrived_(ranks) {}

  // Gives nothing if a rank stays away, or brings another size.
  std::optional<std::vector<Floats>> attend(int rank, Floats own) {
    std::unique_lock lock(mutex_);
    const int64_t call = arrivals_ / std::ssize(arrived_);
    const size_t size = own.size();
    arrived_[rank] = std::move(own);
    if (++arrivals_ % std::ssize(arrived_) == 0) {
      complete_ = arrived_;
      all_arrived_.notify_all();
    }
    const bool met =
        all_arrived_.wait_for(lock, std::chrono::seconds(20), [&] { return arrivals_ / std::ssize(arrived_) > call; });
    if (!met || std::ranges::any_of(complete_, [&](const Floats& part) { return part.size() != size; })) return {};
    return complete_;
  }

  size_t ranks() const { return arrived_.size(); }

 private:
  std::mutex mutex_;
  std::condition_variable all_arrived_;
  std::vector<Floats> arrived_, complete_;
  int64_t arrivals_ = 0;
};

bool copy(void* to, const void* from, size_t floats, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, floats * sizeof(float), cudaMemcpyDefault, stream) == cudaSuccess &&
         cudaStreamSynchronize(stream) == cudaSuccess;
}

Floats sum(const std::vector<Floats>& parts, size_t first, size_t count) {
  Floats sums(count);
  for (const Floats& part : parts) std::transform(sums.begin(), sums.end(), &part[first], sums.begin(), std::plus());
  return sums;
}

Floats join(const std::vector<Floats>& parts) {
  Floats all;
  for (const Floats& part : parts) all.append_range(part);
  return all;
}

}  // namespace

struct Nccl::Communicator {
  std::shared_ptr<Meeting> meeting;
  int rank;

  Result exchange(const void* in, size_t floats, void* out, cudaStream_t stream, const auto& combine) const {
    Floats own(floats);
    if (!copy(own.data(), in, floats, stream)) return kFailed;
    const auto parts = meeting->attend(rank, std::move(own));
    if (!parts) return kFailed;
    const Floats result = combine(*parts);
    return copy(out, result.data(), result.size(), stream) ? Result::kSuccess : kFailed;
  }
};

extern "C" {

Nccl::Result ncclGetUniqueId(Nccl::Id* id) {
  static std::atomic<int> next = 0;
  const int number = next++;
  std::memcpy(id->bytes, &number, sizeof number);
  return {};
}

Nccl::Result ncclCommInitRank(Nccl::Communicator** made, int ranks, Nccl::Id id, int rank) {
  static std::mutex mutex;
  static std::map<int, std::shared_ptr<Meeting>> meetings;
  int number = 0;
  std::memcpy(&number, id.bytes, sizeof number);
  const std::lock_guard lock(mutex);
  *made = new Nccl::Communicator{meetings.try_emplace(number, std::make_shared<Meeting>(ranks)).first->second, rank};
  return {};
}

Nccl::Result ncclCommDestroy(Nccl::Communicator* communicator) {
  delete communicator;
  return {};
}

Nccl::Result ncclCommGetAsyncError(Nccl::Communicator* /*communicator*/, Nccl::Result* error) { return *error = {}; }
const char* ncclGetErrorString(Nccl::Result /*result*/) { return "the ranks' calls differ, or a kernel has failed"; }
const char* ncclGetLastError(Nccl::Communicator* /*communicator*/) { return cudaGetErrorString(cudaGetLastError()); }

Nccl::Result ncclAllReduce(const void* in, void* out, size_t count, Nccl::Type /*float32*/, Nccl::Operation /*sum*/,
                           Nccl::Communicator* communicator, cudaStream_t stream) {
  return communicator->exchange(in, count, out, stream, [&](const auto& parts) { return sum(parts, 0, count); });
}

Nccl::Result ncclReduceScatter(const void* in, void* out, size_t count, Nccl::Type /*float32*/, Nccl::Operation /*sum*/,
                               Nccl::Communicator* communicator, cudaStream_t stream) {
  return communicator->exchange(in, count * communicator->meeting->ranks(), out, stream,
                                [&](const auto& parts) { return sum(parts, communicator->rank * count, count); });
}

Nccl::Result ncclAllGather(const void* in, void* out, size_t bytes, Nccl::Type /*int8*/,
                           Nccl::Communicator* communicator, cudaStream_t stream) {
  return communicator->exchange(in, bytes / sizeof(float), out, stream, join);
}
}
