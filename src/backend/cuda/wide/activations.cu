#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/normalize.cuh"

namespace headrace::cuda::wide {
namespace {

// The kernel before wrote the last tokens last, so they are still in the L2 cache.
__device__ int token_from_end() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

__global__ void normalize_kernel(Stream in, NormOutputs out, std::span<Counter> cleared, TokenCount tokens) {
  const int token = token_from_end();
  prefetch_norm(in);
  const bool is_live = begin_token(tokens, token);
  if (token == 0) {
    for (size_t i = threadIdx.x; i < cleared.size(); i += blockDim.x) cleared[i].value = 0;
  }
  if (!is_live) return;
  normalize_token(in, out, token, [&](int channel) { return ChannelRun::load(in.residual[token] + channel); });
}

__global__ void quantize_kernel(PerToken<const bf16> in, int width, Activations out, TokenCount tokens) {
  const int token = token_from_end();
  if (!begin_token(tokens, token)) return;
  for_each_run(round_up(width, int{kChannelsPerWarp}), [&](int channel) {
    store_quantized(channel < width ? ChannelRun::load(in[token] + channel) : ChannelRun{}, out, token, channel, width);
  });
}

}  // namespace

Activations Activations::carve(Carver& carver, WeightFormat format, int64_t rows, int width) {
  const int blocks = ceil_div(width, kScaleBlock);
  const int64_t row_bytes = int64_t{blocks} * kScaleBlock * size_of(format);
  Activations activations{.values = {carver.take<std::byte>(rows * row_bytes), row_bytes}};
  if (format == WeightFormat::kFp8Block) {
    const int64_t row_scales = round_up(blocks, kScalesPerFetch);
    activations.scales = {carver.take<float>(rows * row_scales), row_scales};
  }
  return activations;
}

void normalize(const Stream& in, const NormOutputs& out, std::span<Counter> cleared, const Context& context) {
  launch(normalize_kernel, block_per_token(context.tokens, in.hidden), context.stream, in, out, cleared,
         context.tokens);
}

void quantize(PerToken<const bf16> in, int width, const Activations& out, const Context& context) {
  launch(quantize_kernel, block_per_token(context.tokens, width), context.stream, in, width, out, context.tokens);
}

}  // namespace headrace::cuda::wide
