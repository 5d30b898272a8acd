// Decoding when latency matters. A cluster takes one head of one row, in blocks that are small enough to start beside
// the kernel before them and that have everything but the token in registers by the time it ends. They exchange their
// outputs, for the norm, while the state is already on its way out.
#include "backend/cuda/delta_rule/decode.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kCluster = kFewRowsCluster;
constexpr int kOwned = kHeadSize / kCluster;

using Maker = ChannelMaker<kOwned>;
using Tile = StateTile<2>;

constexpr int kStateWarps = kOwned / 2 * Tile::kLanes / kWarpSize;  // The next warp finishes the output.

struct Shared {
  Channels<kOwned> channels;
  float2 outputs[kHeadSize / 2];  // Of the whole head.
  Barrier delivered;
};

__global__ void __maxnreg__(72) decode_few(DeltaRuleArgs args, Rows rows) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    shared.delivered.initialize(1);
    shared.delivered.arrive_expecting(sizeof(shared.outputs));
  }
  const int head = blockIdx.x / kCluster;
  const int first_value = blockIdx.x % kCluster * kOwned;
  const Maker maker(args, head, first_value);
  const RowPages pages = RowPages::of(args, rows, blockIdx.y);
  Maker::Inputs inputs = maker.load_window(pages.from);
  Tile state;
  state.load(pages.from && warp < kStateWarps ? pages.from.state(head) + first_value * kHeadSize : nullptr);
  wait_for_earlier_kernels();
  if (!pages.to) return;

  maker.load_token(args.projected[blockIdx.y], Columns{args.heads}, head, inputs);
  maker.make(inputs, shared.channels);
  __syncthreads();

  cluster_arrive();  // This block's barrier is ready, and it has used the window that the blocks share.
  float outputs[2];
  if (warp < kStateWarps) state.advance(shared.channels, fast_sigmoid(inputs.beta_logit), outputs);
  cluster_wait();
  if (warp < kStateWarps) {
    if (Tile::lane() < kCluster) {
      send(Tile::lane(), shared.outputs[(first_value + Tile::first_value()) / 2], {outputs[0], outputs[1]},
           shared.delivered);
    }
    state.store(pages.to.state(head) + first_value * kHeadSize);
  }
  maker.store_window(inputs, first_value, pages.to);
  if (warp == kStateWarps) {
    const unsigned run = threadIdx.x % kWarpSize;
    const float4 gate = shared.channels.gate(run % (kOwned / 4));
    auto* out = reinterpret_cast<uint2*>(args.out[blockIdx.y]) + head * kHeadRuns;
    shared.delivered.wait(0);
    const uint2 result = gated_norm(reinterpret_cast<const float4*>(shared.outputs)[run], gate, args.head_norm.epsilon);
    if (4 * run - first_value < kOwned) out[run] = result;
  }
}

}  // namespace

void decode_few_rows(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  launch(decode_few, {.grid = dim3(args.heads * kCluster, rows.count), .block = Maker::kThreads, .cluster = kCluster},
         stream, args, rows);
}

}  // namespace headrace::cuda::delta_rule
