// The engine's decoding: convolution, gates, the recurrence through the ring, and the gated norm, in one kernel.
// Everything but the token itself is requested before the kernel that makes the token has ended.
#include "backend/cuda/delta_rule/mixer.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"

namespace headrace::cuda {
namespace delta_rule {
namespace {

// One token's channels. A block has all of the query, key and decay, and kOwned of the values and gates.
struct Channels {
  Token token;
  float gates[kHeadSize];  // Times the norm's weight.
  float4 squares[2];       // Of the query and the key: one sum from each warp.
  float beta;

  __device__ TokenScalars scalars() const {
    const auto total = [](float4 sums) { return (sums.x + sums.y) + (sums.z + sums.w); };
    return {mixer_normalizer().query(total(squares[kQuery])), mixer_normalizer().key(total(squares[kKey])), beta};
  }
};

// A thread's share of the way from a token's projection to its Channels, with the weights for it in registers. Each
// quad makes two channels of the decay or the gate, and most threads convolve one channel.
template <int kOwned>
class ChannelMaker {
 public:
  static constexpr int kThreads = 2 * (kHeadSize + kOwned);

  __device__ ChannelMaker(const DeltaRuleArgs& args, int head, int first_value)
      : args_(args), form_(args.decay_log_rate, args.decay_lower_bound, head) {
    const Columns columns(args, head);
    const int part = threadIdx.x / kHeadSize;
    convolved_ = threadIdx.x % kHeadSize + (part == kValue ? first_value : 0);
    column_ = columns.of(part) + convolved_;
    if (convolves()) filter_ = reinterpret_cast<const float4*>(args.filters)[column_];

    const int first = threadIdx.x / 4 * 2 + (is_gate() ? first_value - kHeadSize : 0);
    projected_ = first + threadIdx.x % 2;
    constant_ = is_gate() ? args.head_norm.weight[projected_] : mixer_decay_bias(args, head, projected_);
    beta_column_ = columns.beta();
    input_column_ = is_gate() ? columns.gate() : columns.decay();
    if (up() == nullptr) {
      if (is_gate()) input_column_ += projected_;
      return;
    }
    // Quads 2 i and 2 i + 1 take the even and the odd words of the low-rank vector that meet piece i of the weights.
    const unsigned lane = threadIdx.x % kWarpSize;
    input_column_ += 2 * (lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) weights_[i] = RankFragment::load(up() + (head * kHeadSize + first + i) * kHeadSize);
  }

  __device__ void load_window(const Row& row) {
#pragma unroll
    for (int i = 0; i < kEarlierTokens; ++i) {
      inputs_[i] =
          convolves() && row.from ? window_of(args_, row.from, row.position - kEarlierTokens + i)[column_] : bf16{};
    }
  }

  __device__ void load_token(const bf16* projected) {
    if (up() != nullptr) {
      const auto* words = reinterpret_cast<const uint32_t*>(projected + input_column_);
      input_ = {words[0], words[2]};
    } else {
      input_.x = *reinterpret_cast<const uint16_t*>(projected + input_column_);
    }
    // The one thread that takes beta convolves nothing.
    inputs_[kEarlierTokens] = projected[convolves() ? column_ : beta_column_];
  }

  // The block must synchronise before it reads the channels.
  __device__ void make(Channels& channels) const {
    const float current = inputs_[kEarlierTokens];
    const float sum = filter_.x * float{inputs_[0]} + filter_.y * float{inputs_[1]} + filter_.z * float{inputs_[2]} +
                      filter_.w * current;
    const float convolved = sum * fast_sigmoid(sum);
    const float squares = warp_sum(convolved * convolved);
    const float x = up() != nullptr ? project() : unpack_bf16(input_.x).x;
    float factor[1] = {x + constant_};
    if (is_gate()) {
      if (threadIdx.x % 4 < 2) channels.gates[projected_] = constant_ * activate_gate(args_, x);
      if (threadIdx.x == kThreads - 1) channels.beta = fast_sigmoid(current);
    } else {
      form_.apply(factor);
      if (threadIdx.x % 4 < 2) channels.token.parts[kDecay][projected_] = factor[0];
      if (threadIdx.x % kWarpSize == 0) reinterpret_cast<float*>(channels.squares)[threadIdx.x / kWarpSize] = squares;
    }
    if (convolves()) channels.token.parts[threadIdx.x / kHeadSize][convolved_] = convolved;
  }

  // Blocks that share a channel all store the same value, in rows of the window that none of them reads.
  __device__ void store_window(const Row& row) const {
    if (!convolves()) return;
    window_of(args_, row.to, row.position)[column_] = inputs_[kEarlierTokens];
    if (row.from.state == row.to.state) return;
#pragma unroll
    for (int i = 0; i < kEarlierTokens; ++i) {
      window_of(args_, row.to, row.position - kEarlierTokens + i)[column_] = inputs_[i];
    }
  }

 private:
  __device__ static bool is_gate() { return threadIdx.x >= 2 * kHeadSize; }
  __device__ static bool convolves() { return threadIdx.x < 2 * kHeadSize + kOwned; }
  __device__ const bf16* up() const { return is_gate() ? args_.gate_up : args_.decay_up; }

  // Each tensor-core product multiplies a piece's even and odd words by every quad's input, and the two sums that count
  // land in lane i. The quad's even lanes then collect its first channel, and the odd ones its second.
  __device__ float project() const {
    float parts[2] = {};
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) {
        const uint4 piece = weights_[channel].pieces[i];
        float tile[4] = {};
        mma_bf16(tile, {piece.x, piece.y, piece.z, piece.w}, input_.x, input_.y);
        if (threadIdx.x % 4 == i) parts[channel] = tile[0] + tile[3];
      }
    }
    const bool odd = threadIdx.x % 2 != 0;
    const float half = (odd ? parts[1] : parts[0]) + __shfl_xor_sync(kAllLanes, odd ? parts[0] : parts[1], 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }

  const DeltaRuleArgs& args_;
  DecayForm form_;
  RankFragment weights_[2] = {};
  float4 filter_{};
  float constant_;             // The decay's bias or the norm's weight.
  int convolved_, projected_;  // Channels of the head.
  int column_, input_column_, beta_column_;

  bf16 inputs_[kFilterTaps] = {};
  uint2 input_{};  // Of the decay or the gate.
};

// By one warp, of which each lane stores four values if its block has their gates.
__device__ void store_gated_norm(const float* outputs, const Channels& channels, float epsilon, bool owned, bf16* out) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const float4 x = reinterpret_cast<const float4*>(outputs)[lane];
  const float4 gate = owned ? reinterpret_cast<const float4*>(channels.gates)[lane] : float4{};
  const float scale = fast_rsqrt(warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w) / kHeadSize + epsilon);
  if (!owned) return;
  reinterpret_cast<uint2*>(out)[lane] = {pack_bf16(x.x * gate.x * scale, x.y * gate.y * scale),
                                         pack_bf16(x.z * gate.z * scale, x.w * gate.w * scale)};
}

// For latency. The blocks are small enough to start beside the kernel before them. They exchange outputs for the norm.
__global__ void __maxnreg__(80) decode_single_rows(const __grid_constant__ DeltaRuleArgs args, Rows rows) {
  constexpr int kOwned = SingleRow::kOwned;
  __shared__ SingleRow::Shared source_shared;
  __shared__ Channels channels;
  alignas(16) __shared__ float outputs[kHeadSize];
  __shared__ Barrier delivered;
  let_next_kernel_start();
  const int warp = uniform_warp_index();
  const bool has_state = warp < SingleRow::kStateThreads / kWarpSize;
  if (threadIdx.x == 0) {
    delivered.initialize(1);
    delivered.arrive_expecting(sizeof(outputs));
  }
  const int head = SingleRow::head();
  ChannelMaker<kOwned> maker(args, head, SingleRow::first_value());
  SingleRow::Tile state(SingleRow::first_value());
  SingleRow source(source_shared, rows.count, page_layout(), [&](int i) { return mixer_row(args, rows, i); }, state);
  const HeadRow& row = source.row(0);
  maker.load_window(row);
  wait_for_earlier_kernels();
  if (!row.live) return;

  maker.load_token(args.projected[blockIdx.y]);
  source.take(0, state);  // While the token is on its way. Beside busy kernels, the state may still be too.
  Record* record = has_state ? row.begin(state, page_layout(), head) : nullptr;
  maker.make(channels);
  __syncthreads();
  if (has_state) {
    const float output = state.step(channels.token, channels.scalars(), record);
    if (state.copy_index() < SingleRow::kCluster) {
      send(state.copy_index(), outputs[state.own_value()], output, delivered);
    }
  }
  maker.store_window(row);
  if (warp == SingleRow::kStateThreads / kWarpSize) {
    const bool owned = threadIdx.x % kWarpSize * 4 - SingleRow::first_value() < kOwned;
    delivered.wait(0);
    store_gated_norm(outputs, channels, args.head_norm.epsilon, owned, args.out[blockIdx.y] + head * kHeadSize);
  }
}

struct StreamShared {
  RowStream::Shared source;
  // The other warps move on to the next row while one finishes the output.
  Channels channels[2];
  alignas(16) float outputs[kHeadSize];
};

// For bandwidth: the checkpoints and records are read once, and little else moves.
__global__ void __launch_bounds__(RowStream::kStateThreads, 1)
    decode_row_streams(const __grid_constant__ DeltaRuleArgs args, Rows rows) {
  auto& shared = dynamic_shared<StreamShared>();
  let_next_kernel_start();
  const int head = RowStream::head();
  ChannelMaker<kHeadSize> maker(args, head, 0);
  RowStream::Tile state(0);
  RowStream source(shared.source, rows.count, page_layout(), [&](int i) { return mixer_row(args, rows, i); }, state);
  maker.load_window(source.row(0));
  wait_for_earlier_kernels();
  if (source.row(0).live) maker.load_token(args.projected[source.index(0)]);

  for (int i = 0; i < source.count(); ++i) {
    const HeadRow& row = source.row(i);
    Channels& channels = shared.channels[i % 2];
    if (row.live) {
      maker.make(channels);
      maker.store_window(row);
    }
    if (i + 1 < source.count() && source.row(i + 1).live) {
      maker.load_window(source.row(i + 1));
      maker.load_token(args.projected[source.index(i + 1)]);
    }
    source.take(i, state);
    if (!row.live) continue;

    const float output = state.step(channels.token, channels.scalars(), row.begin(state, page_layout(), head));
    if (state.is_owner()) shared.outputs[state.own_value()] = output;
    __syncthreads();
    if (threadIdx.x / kWarpSize == RowStream::kStateThreads / kWarpSize - 2) {
      store_gated_norm(shared.outputs, channels, args.head_norm.epsilon, true,
                       args.out[source.index(i)] + head * kHeadSize);
    }
  }
}

}  // namespace
}  // namespace delta_rule

void delta_rule_decode(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace delta_rule;
  if (rows.count * args.heads * SingleRow::kCluster <= multiprocessor_count()) {
    launch(decode_single_rows,
           {.grid = SingleRow::grid(args.heads, rows.count),
            .block = ChannelMaker<SingleRow::kOwned>::kThreads,
            .cluster = SingleRow::kCluster},
           stream, args, rows);
  } else {
    static_assert(ChannelMaker<kHeadSize>::kThreads == RowStream::kStateThreads);
    launch(decode_row_streams,
           {.grid = RowStream::grid(args.heads, rows.count),
            .block = RowStream::kStateThreads,
            .shared_bytes = sizeof(StreamShared)},
           stream, args, rows);
  }
}

}  // namespace headrace::cuda
