#include "backend/cuda/ranks/exchange.h"

#include <fmt/format.h>

#include <cstdlib>
#include <exception>
#include <thread>

#include "backend/cuda/runtime/check.h"

namespace headrace::cuda {
namespace {

// NCCL takes its settings from the environment, which keeps the last word.
Nccl load_with_defaults(const RankPlace& place, const BackendOptions& options, const GpuChoice& gpu) {
  const auto set = [](const char* name, const char* value) { ::setenv(name, value, 0); };
  set("NCCL_RUNTIME_CONNECT", "0");  // Or it would take its buffers after the arena has taken all that is free.
  set("NCCL_RAS_ENABLE", "0");       // A port at which anyone on the host may ask about the ranks.
  set("NCCL_GRAPH_REGISTER", "0");   // It would try to register all our memory, which is one cudaMalloc.
  if (options.ranks_on_host == place.layout.ranks()) set("NCCL_SOCKET_IFNAME", "lo");
  if (gpu.any_shared) {  // It refuses two ranks on one GPU, unless it takes them for two hosts.
    set("NCCL_HOSTID", fmt::format("rank{}", place.rank).c_str());
    set("NCCL_IB_DISABLE", "1");
  }
  return Nccl::load();
}

}  // namespace

Exchange::Exchange(const Model& model, const BackendOptions& options, const GpuChoice& gpu)
    : place_(model.place), sharing_(Sharing::of(model)) {
  if (!sharing_.exists()) return;
  static const Nccl nccl = load_with_defaults(place_, options, gpu);
  nccl_ = &nccl;
  if (sharing_.members > 1) group_ = connect(Scope::kGroup, *options.collectives);
  if (sharing_.groups > 1) peers_ = connect(Scope::kPeers, *options.collectives);
}

Exchange::Communicator Exchange::connect(Scope scope, Collectives& collectives) const {
  Nccl::Id id{};
  if (place_.index(scope) == 0) nccl_->check(nccl_->get_unique_id(&id));
  id = gather_values(collectives, place_, scope, id).front();
  Nccl::Communicator* made = nullptr;
  nccl_->check(nccl_->init_rank(&made, place_.size(scope), id, place_.index(scope)));
  return {made, Close{nccl_}};
}

// After a failure it would wait for ever: for ranks that go on, or for a graph whose capture was cut short.
void Exchange::Close::operator()(Nccl::Communicator* communicator) const {
  if (std::uncaught_exceptions() == 0) nccl->destroy(communicator);
}

void Exchange::sum(std::span<float> values, cudaStream_t stream) {
  if (!group_) return;
  nccl_->check(nccl_->all_reduce(values.data(), values.data(), values.size(), Nccl::Type::kFloat32,
                                 Nccl::Operation::kSum, group_.get(), stream));
  traffic_.add(std::ssize(std::as_bytes(values)));
}

void Exchange::gather(Scope scope, std::span<std::byte> all, cudaStream_t stream) {
  const size_t part = all.size() / place_.size(scope);
  nccl_->check(
      nccl_->all_gather(&all[place_.index(scope) * part], all.data(), part, Nccl::Type::kInt8, of(scope), stream));
  traffic_.add(std::ssize(all));
}

void Exchange::scatter_sums(Scope scope, std::span<const float> all, float* own, cudaStream_t stream) {
  nccl_->check(nccl_->reduce_scatter(all.data(), own, all.size() / place_.size(scope), Nccl::Type::kFloat32,
                                     Nccl::Operation::kSum, of(scope), stream));
  traffic_.add(std::ssize(std::as_bytes(all)));
}

void Exchange::wait_for(cudaEvent_t event) const {
  while (nccl_ != nullptr && cudaEventQuery(event) == cudaErrorNotReady) {
    for (Nccl::Communicator* communicator : {group_.get(), peers_.get()}) {
      Nccl::Result error = Nccl::Result::kSuccess;
      if (communicator != nullptr) nccl_->check(nccl_->get_async_error(communicator, &error));
      nccl_->check(error);
    }
    std::this_thread::yield();
  }
  check(cudaEventSynchronize(event));
}

}  // namespace headrace::cuda
