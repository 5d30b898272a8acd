// The norm and the encoding of one token, by one block.
#pragma once

#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/channels.cuh"

namespace headrace::cuda::wide {

// By a whole block.
__device__ inline void clear_counters(std::span<Counter> counters) {
  for (size_t i = threadIdx.x; i < counters.size(); i += blockDim.x) counters[i].value = 0;
}

// At most once in a kernel.
__device__ inline float block_sum(float value) {
  __shared__ float warp_sums[kMaxTokenWarps];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0F);
}

// By a whole warp. Runs past `width` are zero.
__device__ inline void store_quantized(const ChannelRun& run, const Activations& out, int token, int channel,
                                       int width) {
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

// A run is one word of 4-bit weights. This inverts interleaved_channel().
__device__ inline void store_interleaved(const ChannelRun& run, bf16* row, int channel) {
  const int thread = channel / 32 % 4;
  const int word = channel / 8 % 4;
  auto* const pairs = reinterpret_cast<uint32_t*>(row + channel / kScaleBlock * kScaleBlock + 32 * word + 2 * thread);
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) pairs[4 * pair] = pack_bf16(run.values[pair], run.values[pair + 4]);
}

// As store_quantized, in every encoding.
__device__ inline void store_encoded(const ChannelRun& run, const Encodings& out, int token, int channel, int width) {
  const auto row_of = [&](const Activations& rows) { return reinterpret_cast<bf16*>(rows.values[token]); };
  if (channel < width) {
    if (out.rounded.values.data != nullptr) run.store(row_of(out.rounded) + channel);
    if (out.interleaved.values.data != nullptr) store_interleaved(run, row_of(out.interleaved), channel);
  }
  if (out.quantized.values.data != nullptr) store_quantized(run, out.quantized, token, channel, width);
}

__device__ inline void encode_row(PerToken<const bf16> in, int width, const Encodings& out, int row) {
  for_each_run(round_up(width, int{kChannelsPerWarp}), [&](int channel) {
    store_encoded(channel < width ? ChannelRun::load(in[row] + channel) : ChannelRun{}, out, row, channel, width);
  });
}

// For a kernel's start, before it waits.
__device__ inline void prefetch_norm(const Stream& stream) {
  if (blockIdx.x > 0) return;
  for_each_run(stream.hidden, [&](int channel) { prefetch_line(stream.norm.weight + channel); });
}

// update(channel) gives each run of the token's residual, and leaves all but a thread's last in memory too. Then whole
// warps call visit(run, channel), with zeros past the end.
template <typename Update, typename Visit>
__device__ inline void for_each_normalized_run(const Stream& in, int token, const Update& update, const Visit& visit) {
  float squares = 0;
  ChannelRun last_run;  // Usually this thread's only one.
  int last_channel = -1;
  for_each_run(in.hidden, [&](int channel) {
    last_run = update(channel);
    last_channel = channel;
#pragma unroll
    for (const float value : last_run.values) squares += value * value;
  });
  const float factor = rsqrtf(block_sum(squares) / static_cast<float>(in.hidden) + in.norm.epsilon);

  for_each_run(round_up(in.hidden, int{kChannelsPerWarp}), [&](int channel) {
    ChannelRun run;
    if (channel < in.hidden) {
      run = channel == last_channel ? last_run : ChannelRun::load(in.residual[token] + channel);
      const ChannelRun weight = ChannelRun::load(in.norm.weight + channel);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) run.values[i] *= factor * weight.values[i];
    }
    visit(run, channel);
  });
}

template <typename Update>
__device__ inline void normalize_token(const Stream& in, const Encodings& out, int token, const Update& update) {
  for_each_normalized_run(in, token, update, [&](const ChannelRun& run, int channel) {
    store_encoded(run, out, token, channel, in.hidden);
  });
}

}  // namespace headrace::cuda::wide
