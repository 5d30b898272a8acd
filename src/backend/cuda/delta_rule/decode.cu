// One token for each row. Bound by reading and writing the state once, and for a single row by latency.
//
// A cluster serves one head of several rows, and keeps the head's low-rank weights in registers. Each of its blocks
// owns a quarter of the channels: of the query, key, value, decay and gate, and of the state along the *keys*. With D
// the decayed state, and q and k normalised,
//
//   u = beta (v - D k);   S = D + u k^T;   S q = D q + u (k . q)
//
// so a single exchange of partial dot products tells every block all of u and all of the output, whose norm needs no
// second one.
#include <algorithm>

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/mixer.cuh"

namespace headrace::cuda {
namespace delta_rule {
namespace {

constexpr int kCluster = 4;
constexpr int kOwned = kHeadSize / kCluster;  // Channels of a block.
constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;

// A thread holds 4 values by 4 keys of the state. All float4 below are runs of four channels.
constexpr int kKeyRuns = kOwned / 4;
constexpr int kValueRuns = kHeadSize / 4;

// The first four warps project the decay and the others the gate, 8 channels each. Some have one more duty.
constexpr int kFirstGateWarp = 4;
constexpr int kFirstConvolutionWarp = 4;  // One for each Part.
constexpr int kSumsWarp = 0;
constexpr int kValueWarp = 1;
constexpr int kOutputWarp = 7;

// The block's channels of one token.
struct Channels {
  float4 convolved[kParts][kKeyRuns];
  float4 decay[kKeyRuns];
  float4 gate[kKeyRuns];  // Times the norm's weight.
};

// What the blocks tell each other. The query and key are not normalised yet.
struct Inbox {
  float4 state_dot[2][kCluster][kValueRuns];  // [kQuery or kKey]
  float4 sums[kCluster];                      // q . q, k . k, q . k
  float4 value[kValueRuns];
};

// Rows take turns with two of these, since a warp or a block can be one row ahead of another.
struct Turn {
  Channels channels;
  Inbox inbox;
  Barrier delivered;
};

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ float4 total(const float4 (&parts)[kCluster]) { return (parts[0] + parts[1]) + (parts[2] + parts[3]); }

__device__ float4 total(const float4 (&parts)[kCluster][kValueRuns], int run) {
  return total({parts[0][run], parts[1][run], parts[2][run], parts[3][run]});
}

__device__ int warp_index() { return threadIdx.x / kWarpSize; }
__device__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ int own_rank() { return blockIdx.x % kCluster; }
__device__ int own_head() { return blockIdx.x / kCluster; }

// A quad's one channel of the decay or of the gate.
class Projection {
 public:
  __device__ explicit Projection(const DeltaRuleArgs& args) : rate_(expf(args.decay_log_rate[own_head()])) {
    const int channel = own_rank() * kOwned + threadIdx.x / 4 % kOwned;
    const int row = own_head() * kHeadSize + channel;
    weights_ = RankFragment::load((is_gate() ? args.gate_up : args.decay_up) + row * kHeadSize);
    constant_ = is_gate() ? args.head_norm.weight[channel] : args.decay_bias[row];
  }

  // Quads 2 i and 2 i + 1 each take one half of what meets piece i of the weights.
  __device__ static uint2 load_input(const bf16* projected, Columns columns) {
    const bf16* input = projected + (is_gate() ? columns.gate_down() : columns.decay_down());
    return reinterpret_cast<const uint2*>(input)[lane_index() / 8 * 8 + lane_index() % 4 * 2 + lane_index() / 4 % 2];
  }

  // Each product multiplies the halves of one piece by every quad's input. The two that belong together land in lane i.
  __device__ void apply(uint2 input, Channels& channels) const {
    float x = 0;
#pragma unroll
    for (int i = 0; i < RankFragment::kPieces; ++i) {
      const uint4 piece = weights_.pieces[i];
      float tile[4] = {};
      mma_bf16(tile, {piece.x, piece.z, piece.y, piece.w}, input.x, input.y);
      if (lane_index() % 4 == i) x = tile[0] + tile[3];
    }
    x = warp_sum<4>(x);
    const float result = is_gate() ? constant_ * fast_sigmoid(x) : decay_factor(x + constant_, rate_);
    auto* results = reinterpret_cast<float*>(is_gate() ? channels.gate : channels.decay);
    if (lane_index() % 4 == 0) results[threadIdx.x / 4 % kOwned] = result;
  }

 private:
  __device__ static bool is_gate() { return warp_index() >= kFirstGateWarp; }

  RankFragment weights_;
  float constant_;  // The decay's bias or the norm's weight.
  float rate_;
};

// A thread's one channel of the convolution, if it has one.
class Convolution {
 public:
  struct Inputs {
    bf16 tokens[kWindowTokens + 1];
  };

  __device__ explicit Convolution(const DeltaRuleArgs& args)
      : column_(Columns{args.heads}.of(part(), own_head()) + own_rank() * kOwned + lane_index()) {
    if (active()) filter_ = reinterpret_cast<const float4*>(args.filters)[column_];
  }

  __device__ Inputs load_window(const StatePage& page) const {
    Inputs inputs{};
    if (!active() || !page) return inputs;
#pragma unroll
    for (int token = 0; token < kWindowTokens; ++token) inputs.tokens[token] = page.window(token)[column_];
    return inputs;
  }

  __device__ void load_current(const bf16* projected, Inputs& inputs) const {
    if (active()) inputs.tokens[kWindowTokens] = projected[column_];
  }

  __device__ void apply(const Inputs& inputs, Channels& channels, const StatePage& page) const {
    if (!active()) return;
    reinterpret_cast<float*>(channels.convolved[part()])[lane_index()] =
        convolve(filter_, inputs.tokens[0], inputs.tokens[1], inputs.tokens[2], inputs.tokens[3]);
#pragma unroll
    for (int token = 0; token < kWindowTokens; ++token) page.window(token)[column_] = inputs.tokens[token + 1];
  }

 private:
  __device__ static int part() { return warp_index() - kFirstConvolutionWarp; }
  __device__ static bool active() { return part() >= 0 && part() < kParts; }

  int column_;
  float4 filter_{};
};

// The scalars of one token, known once the inbox is full.
struct Scales {
  float query, key, beta, query_dot_key;

  // u for a run of values, scaled to multiply the key as it was before its norm.
  __device__ float4 correction(const Inbox& inbox, int run) const {
    return (beta * key) * (inbox.value[run] + -key * total(inbox.state_dot[kKey], run));
  }
};

class StateTile {
 public:
  __device__ explicit StateTile(const StatePage& page) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = page ? *address(page, i) : float4{};
  }

  __device__ static void prefetch(const StatePage& page) {
    if (page) prefetch_to_l2(address(page, threadIdx.x % 4));
  }

  __device__ void decay_and_send(Turn& turn) {
    const float4 decay = turn.channels.decay[key_run()];
#pragma unroll
    for (float4& row : rows_) row = row * decay;

    // Of the 8 lanes that share these values, four end up with the query's sums and four with the key's: one for each
    // block.
    const int part = key_run() / kCluster;
    const float4 kept = turn.channels.convolved[part][key_run()];
    const float4 given = turn.channels.convolved[1 - part][key_run()];
    const auto sum = [&](float4 row) {
      return warp_sum<kCluster>(dot(row, kept) + __shfl_xor_sync(kAllLanes, dot(row, given), kCluster));
    };
    send(key_run() % kCluster, turn.inbox.state_dot[part][own_rank()][value_run()],
         {sum(rows_[0]), sum(rows_[1]), sum(rows_[2]), sum(rows_[3])}, turn.delivered);
  }

  __device__ void correct_and_store(const Turn& turn, const Scales& scales, const StatePage& page) const {
    const float4 key = turn.channels.convolved[kKey][key_run()];
    const float4 correction = scales.correction(turn.inbox, value_run());
    const float factors[4] = {correction.x, correction.y, correction.z, correction.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) *address(page, i) = rows_[i] + factors[i] * key;
  }

 private:
  __device__ static int key_run() { return threadIdx.x % kKeyRuns; }
  __device__ static int value_run() { return threadIdx.x / kKeyRuns; }

  __device__ static float4* address(const StatePage& page, int row) {
    float* keys = page.state(own_head()) + (4 * value_run() + row) * kHeadSize + own_rank() * kOwned;
    return reinterpret_cast<float4*>(keys) + key_run();
  }

  float4 rows_[4];
};

__device__ void send_channels(Turn& turn) {
  const int run = lane_index() % kKeyRuns;
  const int rank = lane_index() / kKeyRuns;
  const auto& convolved = turn.channels.convolved;
  if (warp_index() == kValueWarp) {
    send(rank, turn.inbox.value[own_rank() * kKeyRuns + run], convolved[kValue][run], turn.delivered);
  } else if (warp_index() == kSumsWarp) {
    const auto sum = [&](Part a, Part b) { return warp_sum<kKeyRuns>(dot(convolved[a][run], convolved[b][run])); };
    const float4 sums{sum(kQuery, kQuery), sum(kKey, kKey), sum(kQuery, kKey), 0};
    if (run == 0) send(rank, turn.inbox.sums[own_rank()], sums, turn.delivered);
  }
}

// One warp forms the head's whole output, for its norm, and stores the block's channels.
__device__ void store_output(const Turn& turn, const Scales& scales, float epsilon, bf16* out) {
  const int run = lane_index();
  const float4 output = scales.query * (total(turn.inbox.state_dot[kQuery], run) +
                                        scales.query_dot_key * scales.correction(turn.inbox, run));
  const float4 gated = output * turn.channels.gate[run % kKeyRuns];
  const float4 result = rsqrtf(warp_sum(dot(output, output)) / kHeadSize + epsilon) * gated;
  if (run / kKeyRuns == own_rank()) {
    reinterpret_cast<uint2*>(out)[run] = {pack_bf16(result.x, result.y), pack_bf16(result.z, result.w)};
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) decode(DeltaRuleArgs args, Rows rows) {
  __shared__ Turn turns[2];
  let_next_kernel_start();
  if (threadIdx.x < 2) turns[threadIdx.x].delivered.initialize(1);
  __syncwarp();
  cluster_arrive();
  const Columns columns{args.heads};
  const Projection projection(args);
  const Convolution convolution(args);
  cluster_wait();

  unsigned served = 0;
  for (int index = blockIdx.y; index < rows.count; index += gridDim.y) {
    const DeviceRow& row = rows.rows[index];
    if (row.token_count == 0) continue;
    const StatePage from(args, rows, row.read_state);
    const StatePage to(args, rows, row.write_state);
    StateTile state(from);
    Convolution::Inputs inputs = convolution.load_window(from);
    if (const int next = index + gridDim.y; next < rows.count && rows.rows[next].token_count > 0) {
      StateTile::prefetch(StatePage(args, rows, rows.rows[next].read_state));
    }
    Turn& turn = turns[served % 2];
    if (threadIdx.x == 0) turn.delivered.arrive_expecting(sizeof(Inbox));
    const bf16* projected = args.projected[index];
    wait_for_earlier_kernels();

    const uint2 low_rank = Projection::load_input(projected, columns);
    const bf16 beta = projected[columns.beta(own_head())];
    convolution.load_current(projected, inputs);
    projection.apply(low_rank, turn.channels);
    convolution.apply(inputs, turn.channels, to);
    __syncthreads();

    state.decay_and_send(turn);
    send_channels(turn);
    turn.delivered.wait(served++ / 2 % 2);

    const float4 sums = total(turn.inbox.sums);
    const Scales scales{query_scale(sums.x), key_scale(sums.y), fast_sigmoid(beta), sums.z};
    state.correct_and_store(turn, scales, to);
    if (warp_index() == kOutputWarp) {
      store_output(turn, scales, args.head_norm.epsilon, args.out[index] + own_head() * kHeadSize);
    }
  }
  wait_for_earlier_kernels();
}

}  // namespace
}  // namespace delta_rule

void delta_rule_decode(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace delta_rule;
  const int blocks = args.heads * kCluster;
  const int resident = std::max(1, multiprocessor_count() * kBlocksPerMultiprocessor / blocks);
  const int shares = std::min(rows.count, resident);
  launch(decode, {.grid = dim3(blocks, shares), .block = kThreads, .cluster = kCluster}, stream, args, rows);
}

}  // namespace headrace::cuda
