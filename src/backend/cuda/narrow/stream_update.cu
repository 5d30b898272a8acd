// The updates of the residual stream that are not the end of a matrix product.
#include "backend/cuda/narrow/stream_update.cuh"

namespace headrace::cuda::narrow {
namespace {

constexpr int kOpenThreads = 512;
constexpr int kCombineChannels = 2 * kWarpSize;

// One block for each token.
__global__ void __launch_bounds__(kOpenThreads)
    open_stream_kernel(StreamUpdate update, int later_updates, TokenCount tokens) {
  let_next_kernel_start();
  const int token = blockIdx.x;
  const bool is_live = token < *tokens.live;
  wait_for_earlier_kernels();
  if (!is_live) return;

  for (int i = threadIdx.x; i <= later_updates; i += kOpenThreads) update.squares[i * kMaxTokens + token] = 0;
  __syncthreads();
  for (int channel = 2 * threadIdx.x; channel < update.hidden; channel += 2 * kOpenThreads) {
    StreamPair(update, token, channel).add<kWarpSize>(update, token, channel, {});
  }
}

// One warp for each kCombineChannels channels and token.
__global__ void combine_kernel(const Routing* routing, int picks, PerToken<const float> results, StreamUpdate update,
                               TokenCount tokens) {
  let_next_kernel_start();
  const int token = blockIdx.y;
  const int channel = blockIdx.x * kCombineChannels + 2 * threadIdx.x;
  const bool is_live = token < *tokens.live;
  const Term* term = &routing->terms[token][threadIdx.x];
  const bool holds_term = is_live && threadIdx.x < picks;
  const int group = holds_term ? load_from_l2(&term->group) : Term::kNothing;
  const float weight = holds_term ? load_from_l2(&term->weight) : 0;
  wait_for_earlier_kernels();
  if (!is_live) return;

  const StreamPair pair(update, token, channel);
  float2 values[kMaxActiveExperts + 1];
#pragma unroll
  for (int pick = 0; pick <= kMaxActiveExperts; ++pick) {
    const int source = __shfl_sync(kAllLanes, group, pick);
    const float* result = results[source * kMaxTokens + token] + channel;
    values[pick] = source != Term::kNothing ? *reinterpret_cast<const float2*>(result) : float2{};
  }
  float2 sum{};
#pragma unroll
  for (int pick = 0; pick <= kMaxActiveExperts; ++pick) {
    const float factor = __shfl_sync(kAllLanes, weight, pick);
    sum = {sum.x + factor * values[pick].x, sum.y + factor * values[pick].y};
  }
  pair.add<kWarpSize>(update, token, channel, sum);
}

}  // namespace

void open_stream(const StreamUpdate& update, int later_updates, TokenCount tokens, cudaStream_t stream) {
  launch(open_stream_kernel, {dim3(tokens.padded), dim3(kOpenThreads)}, stream, update, later_updates, tokens);
}

void combine(const Routing* routing, int picks, PerToken<const float> results, const StreamUpdate& update,
             TokenCount tokens, cudaStream_t stream) {
  launch(combine_kernel, {dim3(update.hidden / kCombineChannels, tokens.padded), dim3(kWarpSize)}, stream, routing,
         picks, results, update, tokens);
}

}  // namespace headrace::cuda::narrow
