// Prefill's second kernel: carries the state through a row's chunks. chunk.cuh has the equations.
//
// Values do not interact, so a block takes half of a head's. Its warpgroup keeps that half of the state in fp32
// accumulators, while one more warp streams the records into a ring in shared memory. For one long row the time is the
// latency of advance(), and for many rows that of reading the records.
#include "backend/cuda/delta_rule/chunk.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kStateWarps = 4;
constexpr int kThreads = (kStateWarps + 1) * kWarpSize;
constexpr int kKeyTiles = kHeadSize / 8;

// A deep ring leaves no room for a second block on the multiprocessor, which would slow both while others stand idle.
constexpr int kDeepRing = 8;
constexpr int kShallowRing = 4;
constexpr int kShallowBlocksPerMultiprocessor = 2;

struct alignas(128) Stage {
  Transition transition;
  ValueHalf values;
  Barrier full, empty;
};

class Ring {
 public:
  __device__ Ring(Stage* stages, int size) : stages_(stages), size_(size) {}

  __device__ Stage& stage() const { return stages_[index_]; }
  __device__ uint32_t parity() const { return parity_; }

  __device__ void next() {
    if (++index_ == size_) index_ = 0, parity_ ^= 1;
  }

 private:
  Stage* stages_;
  int size_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// A warp's 16 values by all keys, as accumulator tiles.
using State = float[kKeyTiles][4];

__device__ int own_half() { return blockIdx.x % 2; }
__device__ int own_head() { return blockIdx.x / 2; }

// Calls visit(two keys in the page, the same two in registers) for all of a thread's state.
template <typename Visit>
__device__ void visit_state(const StatePage& page, State& state, const Visit& visit) {
  const int warp = own_half() * kStateWarps + threadIdx.x / kWarpSize;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int value = channel_of(2 * warp + i, threadIdx.x % kWarpSize / 4);
    auto* keys = reinterpret_cast<float2*>(page.state(own_head()) + value * kHeadSize) + threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) visit(keys[4 * tile], state[tile][2 * i], state[tile][2 * i + 1]);
  }
}

// Two accumulator tiles side by side are one A fragment.
__device__ void pack_tiles(const float (&left)[4], const float (&right)[4], uint32_t (&fragment)[4]) {
  fragment[0] = pack_bf16(left[0], left[1]);
  fragment[1] = pack_bf16(left[2], left[3]);
  fragment[2] = pack_bf16(right[0], right[1]);
  fragment[3] = pack_bf16(right[2], right[3]);
}

// The two entries of a vector over a tile's columns that meet this lane's accumulators.
__device__ float2 own_columns(const float* columns) {
  return reinterpret_cast<const float2*>(columns)[threadIdx.x % 4];
}

constexpr int kTokenBlockStride = sizeof(Transition::decayed[0][0][0]);
constexpr int kChannelBlockStride = sizeof(Transition::decayed[0]);

// Starts the state's products with the decayed keys (tiles 0 and 1) and queries (2 and 3).
__device__ void start_reading(const State& state, const Transition& transition, float (&read)[4][4]) {
  constexpr int kSteps = kKeyTiles / 2;
  constexpr int kBatch = 8;  // The tensor cores work on one batch while the next is rounded.
  const uint64_t first =
      describe_operand(transition.decayed[0][kKeySinceStart], kChannelBlockStride, kTokenBlockStride);
  uint32_t rounded[kSteps][4];
#pragma unroll
  for (int batch = 0; batch < kSteps; batch += kBatch) {
#pragma unroll
    for (int step = batch; step < batch + kBatch; ++step) {
      pack_tiles(state[2 * step], state[2 * step + 1], rounded[step]);
      pin(rounded[step]);
    }
    warpgroup_fence();
#pragma unroll
    for (int step = batch; step < batch + kBatch; ++step) {
      warpgroup_mma(read, rounded[step], first + step * 2 * kChannelBlockStride / 16);
    }
  }
  warpgroup_commit();
}

// Takes the state through the ring's current chunk, which has arrived, and stores the lane's fragment of the outputs.
__device__ void advance(State& state, Ring& ring, bool is_last, uint4& outputs) {
  Stage& stage = ring.stage();
  const Transition& transition = stage.transition;
  const int lane = threadIdx.x % kWarpSize;
  float read[4][4] = {};
  pin(read);
  start_reading(state, transition, read);

  const uint4 packed_values = stage.values.fragments[threadIdx.x / kWarpSize][lane];
  const uint4 solution = transition.solution[lane];
  const uint4 scores = transition.scores[lane];
  const float2 key_scales[2] = {own_columns(transition.key_scales[0]), own_columns(transition.key_scales[1])};
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) {
    const float2 decay = own_columns(transition.decay + 8 * tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) state[tile][i] *= i % 2 == 0 ? decay.x : decay.y;
  }
  pin(state);
  // The tensor cores are busy, so waiting here is free. Its branch also keeps the work above from moving further down.
  ring.next();
  if (!is_last) ring.stage().full.wait(ring.parity());
  warpgroup_wait();
  pin(read);

  float errors[2][4];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      errors[t][i] =
          unpack_channel(packed_values, 4 * t + i) - read[t][i] * (i % 2 == 0 ? key_scales[t].x : key_scales[t].y);
    }
  }
  uint32_t fragment[4];
  pack_tiles(errors[0], errors[1], fragment);
  float corrections[2][4] = {};
  mma_bf16(corrections[0], fragment, solution.x, solution.y);
  mma_bf16(corrections[1], fragment, solution.z, solution.w);
  pack_tiles(corrections[0], corrections[1], fragment);
  float results[2][4] = {};
  mma_bf16(results[0], fragment, scores.x, scores.y);
  mma_bf16(results[1], fragment, scores.z, scores.w);

  pin(fragment);
  warpgroup_fence();
  warpgroup_mma_transposed(
      state, fragment, describe_operand(transition.decayed[0][kKeyUntilEnd], kTokenBlockStride, kChannelBlockStride));
  warpgroup_commit();
  uint32_t packed[4];
#pragma unroll
  for (int i = 0; i < 8; ++i) results[i / 4][i % 4] += read[2 + i / 4][i % 4];
  pack_tiles(results[0], results[1], packed);
  outputs = {packed[0], packed[1], packed[2], packed[3]};
  warpgroup_wait();
  pin(state);
  if (lane == 0) stage.empty.arrive();
}

// One warp leaves the last inputs of the block's half of each part in the window. A short row keeps some of the old.
__device__ void move_window(const DeltaRuleArgs& args, const DeviceRow& row, const StatePage& from,
                            const StatePage& to) {
  constexpr int kRuns = kHeadSize / 2 / kLaneChannels;
  const int lane = threadIdx.x % kWarpSize;
  if (lane >= kParts * kRuns) return;
  const int column =
      Columns{args.heads}.of(lane / kRuns, own_head()) + (own_half() * kRuns + lane % kRuns) * kLaneChannels;
  uint4 inputs[kWindowTokens] = {};
#pragma unroll
  for (int i = 0; i < kWindowTokens; ++i) {
    const int token = row.token_count - kWindowTokens + i;
    if (token >= 0) {
      inputs[i] = *reinterpret_cast<const uint4*>(args.projected[row.first_token + token] + column);
    } else if (from) {
      inputs[i] = *reinterpret_cast<const uint4*>(from.window(kWindowTokens + token) + column);
    }
  }
#pragma unroll
  for (int i = 0; i < kWindowTokens; ++i) *reinterpret_cast<uint4*>(to.window(i) + column) = inputs[i];
}

__global__ void __launch_bounds__(kThreads, kShallowBlocksPerMultiprocessor)
    recur(DeltaRuleArgs args, Rows rows, Records records, int ring_size) {
  extern __shared__ Stage stages[];
  let_next_kernel_start();
  if (threadIdx.x < ring_size) {
    stages[threadIdx.x].full.initialize(1);
    stages[threadIdx.x].empty.initialize(kStateWarps);
  }
  const DeviceRow row = rows.rows[blockIdx.y];
  const StatePage from(args, rows, row.read_state);
  const StatePage to(args, rows, row.write_state);
  const int first_chunk = Records::first_chunk(row.first_token, blockIdx.y);
  const int end_chunk = first_chunk + ceil_div(row.token_count, int{kChunkTokens});
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);  // Shows the compiler that it is uniform.
  const int lane = threadIdx.x % kWarpSize;
  Ring ring(stages, ring_size);
  __syncthreads();
  wait_for_earlier_kernels();

  if (warp == kStateWarps) {
    for (int chunk = first_chunk; lane == 0 && chunk < end_chunk; ++chunk, ring.next()) {
      Stage& stage = ring.stage();
      const Record& record = records.at(chunk, own_head());
      stage.empty.wait(ring.parity() ^ 1);
      stage.full.arrive_expecting(sizeof(Transition) + sizeof(ValueHalf));
      bulk_copy(stage.transition, record.transition, stage.full);
      bulk_copy(stage.values, record.values[own_half()], stage.full);
    }
    __syncwarp();
    move_window(args, row, from, to);
  } else {
    State state = {};
    if (from) visit_state(from, state, [](float2 stored, float& x, float& y) { x = stored.x, y = stored.y; });
    uint4* outputs = &records.at(first_chunk, own_head()).values[own_half()].fragments[warp][lane];
    ring.stage().full.wait(ring.parity());
    warpgroup_wait();  // Nothing is in flight, but without this the compiler puts a wait before every use of the state.
    for (int chunk = first_chunk; chunk < end_chunk;
         ++chunk, outputs += records.heads * sizeof(Record) / sizeof(uint4)) {
      advance(state, ring, chunk + 1 == end_chunk, *outputs);
    }
    visit_state(to, state, [](float2& stored, float x, float y) { stored = {x, y}; });
  }
}

}  // namespace

void recur_over_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream) {
  const dim3 grid(2 * args.heads, rows.count);
  const int ring_size = 2 * args.heads * rows.count <= multiprocessor_count() ? kDeepRing : kShallowRing;
  launch(recur, {.grid = grid, .block = kThreads, .shared_bytes = ring_size * sizeof(Stage)}, stream, args, rows,
         records, ring_size);
}

}  // namespace headrace::cuda::delta_rule
