#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/normalize.cuh"

namespace headrace::cuda::wide {
namespace {

// The kernel before wrote the last tokens last, so they are still in the L2 cache.
__device__ int token_from_end() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

__global__ void normalize_kernel(Stream in, Encodings out, std::span<Counter> cleared, TokenCount tokens) {
  const int token = token_from_end();
  prefetch_norm(in);
  const bool is_live = begin_token(tokens, token);
  if (token == 0) clear_counters(cleared);
  if (!is_live) return;
  normalize_token(in, out, token, [&](int channel) { return ChannelRun::load(in.residual[token] + channel); });
}

__global__ void clear_kernel(std::span<Counter> counters) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  clear_counters(counters);
}

__global__ void encode_kernel(PerToken<const bf16> in, int width, Encodings out, TokenCount tokens) {
  const int token = token_from_end();
  if (begin_token(tokens, token)) encode_row(in, width, out, token);
}

}  // namespace

Activations Activations::carve(Carver& carver, Encoding encoding, int64_t rows, int width) {
  const bool is_quantized = encoding == Encoding::kQuantized;
  const int blocks = ceil_div(width, kScaleBlock);
  const int64_t row_bytes = int64_t{blocks} * kScaleBlock * (is_quantized ? 1 : int{sizeof(bf16)});
  Activations activations{.values = {carver.take<std::byte>(rows * row_bytes), row_bytes}};
  if (is_quantized) {
    const int64_t row_scales = round_up(blocks, kScalesPerFetch);
    activations.scales = {carver.take<float>(rows * row_scales), row_scales};
  }
  return activations;
}

Activations Encodings::add(Carver& carver, const Matrix& reader, int64_t rows) {
  const Encoding encoding = encoding_for(reader.format);
  Activations& wanted = encoding == Encoding::kRounded     ? rounded
                        : encoding == Encoding::kQuantized ? quantized
                                                           : interleaved;
  if (wanted.values.stride == 0) wanted = Activations::carve(carver, encoding, rows, reader.cols);
  return wanted;
}

void normalize(const Stream& in, const Encodings& out, std::span<Counter> cleared, const Context& context) {
  const Stream read{in.source.data != nullptr ? in.source : in.residual, in.hidden, in.norm};
  launch(normalize_kernel, block_per_token(context.tokens, in.hidden), context.stream, read, out, cleared,
         context.tokens);
}

void clear(std::span<Counter> counters, const Context& context) {
  launch(clear_kernel, {dim3(1), dim3(kMaxTokenWarps * kWarpSize)}, context.stream, counters);
}

void encode(PerToken<const bf16> in, int width, const Encodings& out, const Context& context) {
  launch(encode_kernel, block_per_token(context.tokens, width), context.stream, in, width, out, context.tokens);
}

}  // namespace headrace::cuda::wide
