// Decoding when bandwidth matters: the state is read and written once, and little else moves. A block has a
// multiprocessor to itself. It keeps one head's weights in registers, and takes that head of row after row.
#include <algorithm>

#include "backend/cuda/delta_rule/decode.cuh"

namespace headrace::cuda::delta_rule {
namespace {

using Maker = ChannelMaker<kHeadSize>;
using Tile = StateTile<4>;

static_assert(Maker::kThreads == kHeadRuns * Tile::kLanes);

// At first all blocks compute at the same moments, and memory would idle unless each asks for its next row early. In a
// long run they drift apart, and asking early costs 2%.
constexpr int kMostRowsToPrefetch = 100;

// Rows take turns with two of these, since the other warps move on while one finishes the output.
struct Turn {
  Channels<kHeadSize> channels;
  float4 outputs[kHeadRuns];
};

__global__ void __launch_bounds__(Maker::kThreads, 1) decode_many(DeltaRuleArgs args, Rows rows) {
  __shared__ Turn turns[2];
  let_next_kernel_start();
  const int head = blockIdx.x;
  const Columns columns{args.heads};
  const Maker maker(args, head, 0);
  RowPages next = RowPages::of(args, rows, blockIdx.y);
  Maker::Inputs inputs = maker.load_window(next.from);
  Tile state;
  state.load(next.from ? next.from.state(head) : nullptr);
  wait_for_earlier_kernels();
  if (next.to) maker.load_token(args.projected[blockIdx.y], columns, head, inputs);

  unsigned served = 0;
  for (int index = blockIdx.y; index < rows.count; index += gridDim.y) {
    const StatePage to = next.to;
    next = RowPages::of(args, rows, index + gridDim.y);
    if (rows.count <= kMostRowsToPrefetch && next.from && threadIdx.x == 0) {
      bulk_prefetch_to_l2(next.from.state(head), kHeadSize * kHeadSize * sizeof(float));
    }
    Turn& turn = turns[served % 2];
    if (to) {
      maker.make(inputs, turn.channels);
      maker.store_window(inputs, 0, to);
      __syncthreads();
      float outputs[4];
      state.advance(turn.channels, fast_sigmoid(inputs.beta_logit), outputs);
      if (Tile::lane() == 0) turn.outputs[Tile::first_value() / 4] = {outputs[0], outputs[1], outputs[2], outputs[3]};
      state.store(to.state(head));
    }
    inputs = maker.load_window(next.from);
    if (next.to) maker.load_token(args.projected[index + gridDim.y], columns, head, inputs);
    state.load(next.from ? next.from.state(head) : nullptr);
    if (to) {
      ++served;
      __syncthreads();
      if (const unsigned run = threadIdx.x; run < kHeadRuns) {
        reinterpret_cast<uint2*>(args.out[index])[head * kHeadRuns + run] =
            gated_norm(turn.outputs[run], turn.channels.gate(run), args.head_norm.epsilon);
      }
    }
  }
}

}  // namespace

void decode_many_rows(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  const int shares = std::min(rows.count, std::max(1, multiprocessor_count() / args.heads));
  launch(decode_many, {.grid = dim3(args.heads, shares), .block = Maker::kThreads}, stream, args, rows);
}

}  // namespace headrace::cuda::delta_rule
