#include "backend/cuda/ranks/gpu_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <set>
#include <string_view>

#include "backend/cuda/device.h"
#include "backend/cuda/runtime/check.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

using Uuid = std::array<char, sizeof(cudaUUID_t)>;

Uuid uuid_of(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu));
  return std::bit_cast<Uuid>(properties.uuid);
}

bool may_share() {
  const char* value = std::getenv("HEADRACE_SHARE_GPUS");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

// A launcher may show each rank only its own GPU, so counting them would not tell whether there are enough.
GpuChoice choose_gpu(const RankPlace& place, const BackendOptions& options) {
  if (place.layout.ranks() == 1) return {};
  invariant(options.collectives != nullptr, "a shard comes with collectives");
  int visible = 0;
  check(cudaGetDeviceCount(&visible));
  const int index = options.index_on_host % visible;
  const std::vector<Uuid> chosen = gather_values(*options.collectives, place, Scope::kAll, uuid_of(index));
  const size_t gpus = std::set(chosen.begin(), chosen.end()).size();
  const bool any_shared = gpus < chosen.size();
  if (any_shared && !may_share()) {
    throw SetupError(fmt::format(
        "--tensor-parallel-size {} and --data-parallel-size {} take {} GPUs, and the ranks find {}. Lower them, check "
        "CUDA_VISIBLE_DEVICES, or add hosts with mpirun or srun. For tests, HEADRACE_SHARE_GPUS=1 lets ranks share "
        "GPUs, slowly.",
        place.layout.tensor, place.layout.data, chosen.size(), gpus));
  }
  use_gpu(index);
  return {index, static_cast<int>(std::ranges::count(chosen, chosen[place.rank])), any_shared};
}

}  // namespace headrace::cuda
