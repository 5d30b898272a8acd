// Prefill's last kernel: the gated norm, from the records to the output. Bound by memory.
#include "backend/cuda/delta_rule/chunk.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;

struct Shared {
  UpProjection gate_up;
  float norm_weight[kHeadSize];
};

// Undoes store_values() for all groups. Every load is issued before the first is used.
__device__ void load_outputs(Record& record, uint4 (&outputs)[kGroups][2]) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int i = 0; i < 2; ++i) outputs[group][i] = record.value_fragment(group, i);
  }
#pragma unroll
  for (auto& pair : outputs) {
    const uint4 low = transpose_blocks(pair[0]);
    const uint4 high = transpose_blocks(pair[1]);
    pair[0] = {low.x, low.y, high.x, high.y};
    pair[1] = {low.z, low.w, high.z, high.w};
  }
}

__device__ float mean_square(const uint4 (&outputs)[kGroups][2], int t) {
  float sum = 0;
#pragma unroll
  for (const auto& pair : outputs) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) sum += unpack_channel(pair[t], c) * unpack_channel(pair[t], c);
  }
  return warp_sum<4>(sum) / kHeadSize;
}

__device__ void finish_chunk(const DeltaRuleArgs& args, const Chunk& chunk, const Shared& shared, Record& record) {
  const int pair = threadIdx.x % kWarpSize / 4;
  RankFragment gate_down[2];
  float scales[2];
  bf16* out[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int token = chunk.token(2 * pair + t);
    gate_down[t] = RankFragment::load(args.projected[token] + Columns{args.heads}.gate_down());
    scales[t] = record.transition.query_scales[t][pair];
    out[t] = args.out[token] + blockIdx.x * kHeadSize;
  }
  uint4 outputs[kGroups][2];
  load_outputs(record, outputs);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    scales[t] *= fast_rsqrt(scales[t] * scales[t] * mean_square(outputs, t) + args.head_norm.epsilon);
  }

#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int channel = group * kGroupChannels + threadIdx.x % 4 * kLaneChannels;
    __syncwarp();  // Keeps the compiler from loading the weights of all groups at once, and spilling them.
    LaneValues gates;
    shared.gate_up.apply(gate_down, group, gates);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      float results[kLaneChannels];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        const float normalised = unpack_channel(outputs[group][t], c) * scales[t] * shared.norm_weight[channel + c];
        results[c] = normalised * fast_sigmoid(gates[t][c]);
      }
      const uint4 packed = pack_channels(results);
      if (2 * pair + t < chunk.count) *reinterpret_cast<uint4*>(out[t] + channel) = packed;
    }
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    finish(DeltaRuleArgs args, Rows rows, Records records) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const int head = blockIdx.x;
  shared.gate_up.load(args.gate_up, head);
  if (threadIdx.x < kHeadSize) shared.norm_weight[threadIdx.x] = args.head_norm.weight[threadIdx.x];
  __syncthreads();
  wait_for_earlier_kernels();

  for (int index = blockIdx.y * kWarps + threadIdx.x / kWarpSize; index < records.chunks; index += gridDim.y * kWarps) {
    const Chunk chunk = find_chunk(rows, index);
    if (chunk.count > 0) finish_chunk(args, chunk, shared, records.at(index, head));
  }
}

}  // namespace

void finish_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream) {
  launch(finish, {.grid = chunk_grid(records, kWarps, kBlocksPerMultiprocessor), .block = kThreads}, stream, args, rows,
         records);
}

}  // namespace headrace::cuda::delta_rule
