// The engine's decoding: convolution, gates, the recurrence through the ring, and the gated norm, in one kernel.
// Everything but the tokens themselves is requested before the kernel that makes them has ended.
#include "backend/cuda/delta_rule/mixer_channels.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"
#include "core/error.h"

namespace headrace::cuda {
namespace delta_rule {
namespace {

// Of a live row. Where it can only be one, the compiler then knows.
template <int kTokens>
__device__ int count_of(const Row& row) {
  return kTokens == 1 ? 1 : row.token_count;
}

// By one warp, of which each lane stores four values if its block has their gates.
__device__ void store_gated_norm(const float* outputs, const float* gates, float epsilon, bool owned, bf16* out) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const float4 x = reinterpret_cast<const float4*>(outputs)[lane];
  const float4 gate = owned ? reinterpret_cast<const float4*>(gates)[lane] : float4{};
  const float scale = fast_rsqrt(warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w) / kHeadSize + epsilon);
  if (!owned) return;
  reinterpret_cast<uint2*>(out)[lane] = {pack_bf16(x.x * gate.x * scale, x.y * gate.y * scale),
                                         pack_bf16(x.z * gate.z * scale, x.w * gate.w * scale)};
}

using Slice = StateSlice<2>;
constexpr int kSliceThreads = ChannelMaker<Slice::kOwned>::kThreads;

template <int kTokens>
struct SliceShared {
  Ring ring;
  RowInputs<kTokens> inputs;
  Channels<kTokens> channels;
  alignas(16) float outputs[kTokens][kHeadSize];
  Mbarrier arrived, delivered;  // The ring, and the outputs.
};

// By the two warps without a state, as soon as the kernels before have ended.
template <int kTokens>
__device__ void request_tokens(const DeltaRuleArgs& args, const Row& row, HeadInput* inputs) {
  constexpr int kThreads = kSliceThreads - Slice::kThreads;
  static_assert(2 * kThreads >= kInputRuns);
  const unsigned thread = threadIdx.x % kThreads;
  const RunCopier<1> copiers[] = {{args, Slice::head(), thread}, {args, Slice::head(), kThreads + thread}};
  wait_for_earlier_kernels();
#pragma unroll
  for (const auto& copier : copiers) copier.request_tokens<kTokens>(row, inputs);
}

// For latency. The blocks are small enough to start beside the kernel before them. They exchange outputs for the norm.
template <int kTokens>
__global__ void __maxnreg__(88) decode_single_rows(const __grid_constant__ DeltaRuleArgs args, Rows rows) {
  auto& shared = dynamic_shared<SliceShared<kTokens>>();
  let_next_kernel_start();
  const DeviceRow device_row = rows.rows[blockIdx.y];
  const int head = Slice::head();
  const ChannelMaker<Slice::kOwned> maker(args, head, Slice::first_value());
  HeadRow row{mixer_row(args, rows, device_row)};
  const RunCopier<kEarlierTokens> copier(args, head, threadIdx.x);
  if (!row.live) return wait_for_earlier_kernels();
  const int count = count_of<kTokens>(row);
  const int warp = uniform_warp_index();
  const bool has_state = warp < Slice::kThreads / kWarpSize;
  Slice::Tile state(Slice::first_value());
  state.clear();
  if (row.from && has_state) state.load(page_layout().state(row.from, head), Type::kFloat32);
  if (threadIdx.x == kSliceThreads - 1) {
    shared.arrived.init(1);
    shared.delivered.init(1);
    Mbarrier::publish();
    // All records are fetched, so as not to wait for their number.
    shared.arrived.arrive_expecting(row.from ? sizeof(Ring) : 0);
    if (row.from) bulk_copy(shared.ring, row.from.rings[head], shared.arrived);
    shared.delivered.arrive_expecting(count * sizeof(shared.outputs[0]));
  }
  copier.request_window(row, shared.inputs);
  __syncthreads();

  // The state may come before the tokens or after them, so different warps wait for each.
  if (has_state) shared.arrived.wait(0);
  cluster_arrive();
  if (!has_state) request_tokens<kTokens>(args, row, shared.inputs);
  shared.arrived.wait(0);
  if (row.from) row.lag = row.pending_after(shared.ring.position);
  const auto writes = HeadWrites::of(row, page_layout(), head);
  if (has_state) state.replay(shared.ring.records, row.lag);
  wait_for_earlier_kernels();
  if (has_state) state.store(writes.before, Type::kFloat32);
  wait_for_copies();
  __syncthreads();
  maker.make(shared.inputs, count, shared.channels);
  __syncthreads();
  cluster_wait();
  if (has_state) {
    state.advance<kTokens>(shared.channels.tokens, count, mixer_normalizer(), writes.records, [&](int t, float output) {
      send(state.copy_index(), shared.outputs[t][state.own_value()], output, shared.delivered);
    });
  }
  copier.store_window(row, shared.inputs, Slice::first_value(), Slice::kOwned);
  const int t = kSliceThreads / kWarpSize - 1 - warp;  // The warps without a state come first.
  if (t >= count) return;
  if (Slice::first_value() == 0 && threadIdx.x == kSliceThreads - 1) writes.write_header();
  if (Slice::first_value() == 0) record_keys(shared.channels.tokens[t], writes.records[t]);
  bf16* out = args.out[row.first_token + t] + head * kHeadSize;
  const bool owned = threadIdx.x % kWarpSize * 4 - Slice::first_value() < Slice::kOwned;
  shared.delivered.wait(0);
  store_gated_norm(shared.outputs[t], shared.channels.gates[t], args.head_norm.epsilon, owned, out);
}

template <int kTokens>
struct StreamShared {
  RowStream::Shared source;
  RowInputs<kTokens> inputs[2];
  Channels<kTokens> channels;
  alignas(16) float outputs[kTokens][kHeadSize];
};

// For bandwidth: the checkpoints and records are read once, and little else moves.
template <int kTokens>
__global__ void __launch_bounds__(RowStream::kThreads, 1)
    decode_row_streams(const __grid_constant__ DeltaRuleArgs args, Rows rows) {
  static_assert(ChannelMaker<kHeadSize>::kThreads == RowStream::kThreads);
  auto& shared = dynamic_shared<StreamShared<kTokens>>();
  let_next_kernel_start();
  const int head = RowStream::head();
  const ChannelMaker<kHeadSize> maker(args, head, 0);
  const RunCopier<RowStream::kThreads / kInputRuns> copier(args, head, threadIdx.x);
  RowStream::Tile state(0);
  RowStream source(shared.source, rows.count, page_layout(),
                   [&](int i) { return mixer_row(args, rows, rows.rows[i]); });
  if (source.row(0).live) copier.request_window(source.row(0), shared.inputs[0]);
  const int warp = uniform_warp_index();
  wait_for_earlier_kernels();
  copier.request_tokens<kTokens>(source.row(0), shared.inputs[0]);

  for (int i = 0; i < source.count(); ++i) {
    const HeadRow& row = source.row(i);
    const int count = count_of<kTokens>(row);
    wait_for_copies();
    __syncthreads();
    if (i + 1 < source.count() && source.row(i + 1).live) {
      copier.request_window(source.row(i + 1), shared.inputs[(i + 1) % 2]);
      copier.request_tokens<kTokens>(source.row(i + 1), shared.inputs[(i + 1) % 2]);
    }
    if (row.live) {
      maker.make(shared.inputs[i % 2], count, shared.channels);
      copier.store_window(row, shared.inputs[i % 2], 0, kHeadSize);
    }
    const auto writes = HeadWrites::of(row, page_layout(), head);
    source.take(i, state, writes.before);
    if (!row.live) continue;

    if (threadIdx.x == 0) writes.write_header();
    state.advance<kTokens>(shared.channels.tokens, count, mixer_normalizer(), writes.records,
                           [&](int t, float output) { shared.outputs[t][state.own_value()] = output; });
    __syncthreads();
    const int t = warp / 2;
    if (t >= count) continue;
    if (warp % 2 == 0) {
      record_keys(shared.channels.tokens[t], writes.records[t]);
    } else {
      store_gated_norm(shared.outputs[t], shared.channels.gates[t], args.head_norm.epsilon, true,
                       args.out[row.first_token + t] + head * kHeadSize);
    }
  }
  source.finish();
}

template <int kTokens>
void decode_up_to(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  constexpr int kStreamTokens = kTokens == 1 ? 1 : kRingTokens;
  static_assert(sizeof(StreamShared<kStreamTokens>) <= kMaxSharedBytes);
  if (rows.count * args.heads * Slice::kBlocks <= multiprocessor_count()) {
    launch(decode_single_rows<kTokens>,
           {.grid = Slice::grid(args.heads, rows.count),
            .block = kSliceThreads,
            .shared_bytes = sizeof(SliceShared<kTokens>),
            .cluster = Slice::kBlocks},
           stream, args, rows);
  } else {
    launch(decode_row_streams<kStreamTokens>,
           {.grid = RowStream::grid(args.heads, rows.count),
            .block = RowStream::kThreads,
            .shared_bytes = sizeof(StreamShared<kStreamTokens>)},
           stream, args, rows);
  }
}

}  // namespace
}  // namespace delta_rule

void delta_rule_decode(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace delta_rule;
  const int most = rows.max_row_tokens;
  invariant(most <= kRingTokens, "a decoding row has more tokens than a ring holds");
  (most <= 1 ? decode_up_to<1> : most <= 4 ? decode_up_to<4> : decode_up_to<kRingTokens>)(args, rows, stream);
}

}  // namespace headrace::cuda
