#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/channels.cuh"

namespace headrace::cuda::wide {
namespace {

__device__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// At most once in a kernel.
__device__ float block_sum(float value) {
  __shared__ float warp_sums[kMaxTokenWarps];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0F);
}

// By a whole warp. Runs past `width` are zero.
__device__ void store_quantized(const ChannelRun& run, const Activations& out, int token, int channel, int width) {
  float largest = 0;
#pragma unroll
  for (const float value : run.values) largest = fmaxf(largest, fabsf(value));
  const float scale = fp8_scale(warp_max<kScaleBlock / kRunLength>(largest));
  if (channel >= round_up(width, int{kScaleBlock})) return;

  const float inverse = 1.0F / scale;
  const auto pair = [&](int i) -> uint32_t { return pack_fp8(run.values[i] * inverse, run.values[i + 1] * inverse); };
  *reinterpret_cast<uint2*>(out.values[token] + channel) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  if (channel % kScaleBlock == 0) out.scales[token][channel / kScaleBlock] = scale;
}

__global__ void normalize_kernel(Stream in, NormOutputs out, TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x);
  if (token == 0) for_each_run(in.hidden, [&](int channel) { prefetch(in.norm.weight + channel); });
  const bool is_live = begin_token(tokens, token);
  if (token == 0) {
    for (size_t i = threadIdx.x; i < out.cleared.size(); i += blockDim.x) out.cleared[i].value = 0;
  }
  if (!is_live) return;

  float squares = 0;
  for_each_run(in.hidden, [&](int channel) {
    const ChannelRun run = ChannelRun::load(in.residual[token] + channel);
#pragma unroll
    for (const float value : run.values) squares += value * value;
  });
  const float factor = rsqrtf(block_sum(squares) / static_cast<float>(in.hidden) + in.norm.epsilon);

  for_each_run(round_up(in.hidden, int{kChannelsPerWarp}), [&](int channel) {
    ChannelRun run;
    if (channel < in.hidden) {
      run = ChannelRun::load(in.residual[token] + channel);
      const ChannelRun weight = ChannelRun::load(in.norm.weight + channel);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) run.values[i] *= factor * weight.values[i];
      if (out.rounded.values.data != nullptr) run.store(reinterpret_cast<bf16*>(out.rounded.values[token]) + channel);
    }
    if (out.quantized.values.data != nullptr) store_quantized(run, out.quantized, token, channel, in.hidden);
  });
}

__global__ void quantize_kernel(PerToken<const bf16> in, int width, Activations out, TokenCount tokens) {
  const int token = static_cast<int>(blockIdx.x);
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

void normalize(const Stream& in, const NormOutputs& out, const Context& context) {
  launch(normalize_kernel, block_per_token(context.tokens, in.hidden), context.stream, in, out, context.tokens);
}

void quantize(PerToken<const bf16> in, int width, const Activations& out, const Context& context) {
  launch(quantize_kernel, block_per_token(context.tokens, width), context.stream, in, width, out, context.tokens);
}

}  // namespace headrace::cuda::wide
