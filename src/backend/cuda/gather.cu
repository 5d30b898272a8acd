#include <algorithm>

#include "backend/cuda/gather.h"
#include "backend/cuda/wide/normalize.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace {

using wide::ChannelRun;

struct Gathers {
  Gather each[kMaxGathers];
};

// Grid: (tokens, gathers).
__global__ void __launch_bounds__(wide::kMaxTokenWarps* kWarpSize)
    gather_kernel(const __grid_constant__ Gathers gathers, TokenCount tokens) {
  const Gather& job = gathers.each[blockIdx.y];
  const int token = blockIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int index = job.indices.data != nullptr ? *job.indices[token] : token;
  if (token >= *tokens.live) return;

  const std::byte* from = job.from.bytes[index];
  const auto load = [&](int channel) {
    return job.from.is_float ? ChannelRun::load(reinterpret_cast<const float*>(from) + channel)
                             : ChannelRun::load(reinterpret_cast<const bf16*>(from) + channel);
  };
  float factor = 0;
  if (job.norm.weight != nullptr) {
    float squares = 0;
    wide::for_each_run(job.width, [&](int channel) {
      wide::prefetch_line(job.norm.weight + channel);
      for (const float value : load(channel).values) squares += value * value;
    });
    factor = rsqrtf(wide::block_sum(squares) / static_cast<float>(job.width) + job.norm.epsilon);
  }

  wide::for_each_run(job.width, [&](int channel) {
    ChannelRun run = load(channel);
    if (job.norm.weight != nullptr) {
      const ChannelRun weight = ChannelRun::load(job.norm.weight + channel);
#pragma unroll
      for (int i = 0; i < wide::kRunLength; ++i) run.values[i] *= factor * weight.values[i];
    }
    if (job.to.is_float) {
      run.store(reinterpret_cast<float*>(job.to.bytes[token]) + channel);
    } else {
      run.store(reinterpret_cast<bf16*>(job.to.bytes[token]) + channel);
    }
  });
}

}  // namespace

void gather(std::initializer_list<Gather> gathers, TokenCount tokens, cudaStream_t stream) {
  invariant(gathers.size() <= kMaxGathers, "one kernel takes few gathers");
  Gathers all;
  std::ranges::copy(gathers, all.each);
  LaunchShape shape = wide::block_per_token(tokens, std::ranges::max(gathers, {}, &Gather::width).width);
  shape.grid.y = gathers.size();
  launch(gather_kernel, shape, stream, all, tokens);
}

}  // namespace headrace::cuda
