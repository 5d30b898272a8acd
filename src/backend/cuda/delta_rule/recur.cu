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

struct alignas(sizeof(OperandBlock)) Stage {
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

constexpr int kGroupStride = sizeof(Transition::decayed[0]);

using Decays = float2[kKeyTiles];

// Loads from shared memory are slow while the tensor cores read it, so a chunk's decays are loaded ahead of its turn.
__device__ void load_decays(const Transition& transition, Decays& decays) {
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) decays[tile] = own_columns(transition.decay + 8 * tile);
}

// Starts the state's products with the decayed keys (tiles 0 and 1) and queries (2 and 3).
__device__ void start_reading(const State& state, const Transition& transition, float (&read)[4][4]) {
  constexpr int kSteps = kKeyTiles / 2;
  uint32_t rounded[kSteps][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    pack_tiles(state[2 * step], state[2 * step + 1], rounded[step]);
    pin(rounded[step]);
  }
  const uint64_t first = transition.decayed[0][kKeySinceStart][0].describe(kGroupStride);
  warpgroup_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int offset = step / 2 * kGroupStride + step % 2 * 16 * sizeof(bf16);  // A group lasts two steps.
    warpgroup_mma(read, rounded[step], first + offset / 16);
  }
  warpgroup_commit();
}

// What turns the state's products with the keys into the corrections u.
class Corrector {
 public:
  __device__ explicit Corrector(Stage& stage)
      : values_(stage.values.fragments[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize]) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      key_scales_[t] = own_columns(stage.transition.key_scales[t]);
#pragma unroll
      for (int s = 0; s < 2; ++s) solution_[t][s] = stage.transition.entries(kSolution, t, s);
    }
  }

  __device__ void apply(const float (&read)[4][4], uint32_t (&corrections)[4]) const {
    float errors[2][4];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        errors[t][i] =
            unpack_channel(values_, 4 * t + i) - read[t][i] * (i % 2 == 0 ? key_scales_[t].x : key_scales_[t].y);
      }
    }
    uint32_t rounded[4];
    pack_tiles(errors[0], errors[1], rounded);
    float tiles[2][4] = {};
#pragma unroll
    for (int t = 0; t < 2; ++t) mma_bf16(tiles[t], rounded, solution_[t][0], solution_[t][1]);
    pack_tiles(tiles[0], tiles[1], corrections);
    pin(corrections);
  }

 private:
  uint4 values_;
  float2 key_scales_[2];
  uint32_t solution_[2][2];
};

// Takes the state through the ring's current chunk, which has arrived. Returns the lane's fragment of the outputs.
__device__ uint4 advance(State& state, Decays& decays, Ring& ring, bool is_last) {
  Stage& stage = ring.stage();
  float read[4][4] = {};
  pin(read);
  start_reading(state, stage.transition, read);

  // All this is free while the tensor cores are busy.
  const Corrector corrector(stage);
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) state[tile][i] *= i % 2 == 0 ? decays[tile].x : decays[tile].y;
  }
  pin(state);
  ring.next();
  if (!is_last) ring.stage().full.wait(ring.parity());
  warpgroup_wait();
  pin(read);

  uint32_t corrections[4];
  corrector.apply(read, corrections);
  float results[2][4] = {};
  pin(results);
  warpgroup_fence();
  warpgroup_mma_transposed(state, corrections, stage.transition.decayed[0][kKeyUntilEnd][0].describe(kGroupStride));
  warpgroup_mma(results, corrections, stage.transition.token_matrices[0].describe(0));
  warpgroup_commit();
  load_decays(ring.stage().transition, decays);  // Unused after the last chunk.
  warpgroup_wait();
  pin(state);
  pin(results);
  if (threadIdx.x % kWarpSize == 0) stage.empty.arrive();

  uint32_t outputs[4];
#pragma unroll
  for (int i = 0; i < 8; ++i) results[i / 4][i % 4] += read[2 + i / 4][i % 4];
  pack_tiles(results[0], results[1], outputs);
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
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
  const int warp = uniform_warp_index();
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
    Decays decays;
    load_decays(ring.stage().transition, decays);
    warpgroup_wait();  // Nothing is in flight, but without this the compiler puts a wait before every use of the state.
    for (int chunk = first_chunk; chunk < end_chunk;
         ++chunk, outputs += records.heads * sizeof(Record) / sizeof(uint4)) {
      *outputs = advance(state, decays, ring, chunk + 1 == end_chunk);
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
