#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "backend/backend.h"
#include "backend/cuda/ranks/gpu_choice.h"
#include "backend/cuda/ranks/nccl.h"
#include "backend/cuda/ranks/sharing.h"

namespace headrace::cuda {

// A rank's collectives over device memory, which it queues through NCCL and counts. They can be captured in a graph, by
// all ranks of the scope or by none, and such graphs must be destroyed before this is.
class Exchange {
 public:
  // All ranks call it together. A rank that shares no work loads no library.
  Exchange(const Model& model, const BackendOptions& options, const GpuChoice& gpu);

  const RankPlace& place() const { return place_; }
  const Sharing& sharing() const { return sharing_; }

  // Over the group, in place. It does nothing for a lone member.
  void sum(std::span<float> values, cudaStream_t stream);

  // In these two, `all` has an equal part for each rank of the scope, which has several. gather() works in place.
  void gather(Scope scope, std::span<std::byte> all, cudaStream_t stream);
  void scatter_sums(Scope scope, std::span<const float> all, float* own, cudaStream_t stream);

  // Throws if a link breaks meanwhile, since the kernel that reads from it would never end.
  void wait_for(cudaEvent_t event) const;

  // Since the last call. Whoever replays a graph adds what its capture counted.
  Traffic take_traffic() { return std::exchange(traffic_, {}); }
  void count(const Traffic& replayed) {
    traffic_ = {traffic_.collectives + replayed.collectives, traffic_.bytes + replayed.bytes};
  }

 private:
  struct Close {
    const Nccl* nccl;
    void operator()(Nccl::Communicator* communicator) const;
  };
  using Communicator = std::unique_ptr<Nccl::Communicator, Close>;

  Communicator connect(Scope scope, Collectives& collectives) const;
  Nccl::Communicator* of(Scope scope) const { return (scope == Scope::kGroup ? group_ : peers_).get(); }

  RankPlace place_;
  Sharing sharing_;
  const Nccl* nccl_ = nullptr;
  Communicator group_, peers_;
  Traffic traffic_;
};

}  // namespace headrace::cuda
