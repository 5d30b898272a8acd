// Prefill's third kernel: carries the state through a row's chunks. chunk.cuh has the equations.
//
// Values do not interact, so a block takes half of a head's. Its warpgroup keeps that half of the state in fp32
// accumulators, while one more warp streams the records into a pipeline in shared memory. For one long row the time is
// the latency of advance(), and for many rows that of reading the records.
#include "backend/cuda/delta_rule/plan.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kStateWarps = 4;
constexpr int kThreads = (kStateWarps + 1) * kWarpSize;
constexpr int kKeyTiles = kHeadSize / 8;

// A deep pipeline leaves no room for a second block, which would slow both while other multiprocessors stand idle.
constexpr int kDeepStages = 8;
constexpr int kShallowStages = 4;
constexpr int kShallowBlocksPerMultiprocessor = 2;

constexpr int kProgressChunks = 32;  // Between two reports, each of which holds up the stream of records.

struct alignas(sizeof(OperandBlock)) Stage {
  Transition transition;
  ValueHalf values;
  Mbarrier full, empty;
};

template <int kStages>
class Pipeline {
 public:
  __device__ explicit Pipeline(Stage* stages) : stages_(stages) {}

  __device__ Stage& stage() const { return stages_[passed_ % kStages]; }
  __device__ uint32_t parity() const { return passed_ / kStages % 2; }
  __device__ void next() { ++passed_; }

 private:
  Stage* stages_;
  unsigned passed_ = 0;
};

// A warp's 16 values by all keys, as accumulator tiles.
using State = float[kKeyTiles][4];

__device__ int own_half() { return blockIdx.x % 2; }
__device__ int own_head(const Plan& plan) { return blockIdx.x / 2 % plan.heads; }

// Calls visit(value, the first of two keys, their two registers) for all of a thread's state.
template <typename Visit>
__device__ __forceinline__ void visit_state(State& state, const Visit& visit) {
  const int warp = own_half() * kStateWarps + threadIdx.x / kWarpSize;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int value = channel_of(2 * warp + i, own_pair());
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      visit(value, 8 * tile + 2 * static_cast<int>(quad_lane()), state[tile][2 * i], state[tile][2 * i + 1]);
    }
  }
}

__device__ __forceinline__ void load_state(State& state, const RowPlan& plan, StateLayout layout, int head) {
  const std::byte* stored = layout.state(plan.row.from, head);
  if (layout.type == Type::kFloat32) {
    visit_state(state, [&](int value, int key, float& x, float& y) {
      const float2 pair =
          *reinterpret_cast<const float2*>(reinterpret_cast<const float*>(stored) + value * kHeadSize + key);
      x = pair.x, y = pair.y;
    });
  } else {
    visit_state(state, [&](int value, int key, float& x, float& y) {
      const float2 pair = unpack_bf16(
          *reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint16_t*>(stored) + value * kHeadSize + key));
      x = pair.x, y = pair.y;
    });
    pin(flat(state));  // Or the compiler carries the state as integers, and copies it in every chunk.
  }
#pragma unroll 1
  for (int i = 0; i < plan.pending; ++i) {
    const Record& record = plan.row.from.rings[head].records[i];
    visit_state(state, [&](int value, int key, float& x, float& y) {
      x = __fmaf_rn(record.correction[value], record.key[key], __fmul_rn(x, record.decay[key]));
      y = __fmaf_rn(record.correction[value], record.key[key + 1], __fmul_rn(y, record.decay[key + 1]));
    });
  }
}

__device__ __forceinline__ void store_checkpoint(State& state, const Slot& slot, StateLayout layout, int head,
                                                 int position) {
  std::byte* stored = layout.state(slot, head);
  if (layout.type == Type::kFloat32) {
    visit_state(state, [&](int value, int key, float x, float y) {
      *reinterpret_cast<float2*>(reinterpret_cast<float*>(stored) + value * kHeadSize + key) = {x, y};
    });
  } else {
    visit_state(state, [&](int value, int key, float x, float y) {
      *reinterpret_cast<uint32_t*>(reinterpret_cast<uint16_t*>(stored) + value * kHeadSize + key) = pack_bf16(x, y);
    });
  }
  if (slot.rings != nullptr && own_half() == 0 && threadIdx.x == 0) empty_ring(slot.rings[head], position);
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
    pin_fragment(rounded[step]);
  }
  const SharedOperand first = transition.decayed[0][kKeySinceStart][0].describe(kGroupStride);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int offset = step / 2 * kGroupStride + step % 2 * 16 * sizeof(bf16);  // A group lasts two steps.
    wgmma_bf16(flat(read), rounded[step], first + offset, true);
  }
  wgmma_commit();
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
    pin_fragment(corrections);
  }

 private:
  uint4 values_;
  float2 key_scales_[2];
  uint32_t solution_[2][2];
};

// Takes the state through the pipeline's current chunk, which has arrived. Returns the lane's fragment of the outputs.
template <int kStages>
__device__ uint4 advance(State& state, Decays& decays, Pipeline<kStages>& pipeline, bool is_last) {
  Stage& stage = pipeline.stage();
  float read[4][4] = {};
  pin(flat(read));
  start_reading(state, stage.transition, read);

  // All this is free while the tensor cores are busy.
  const Corrector corrector(stage);
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) state[tile][i] *= i % 2 == 0 ? decays[tile].x : decays[tile].y;
  }
  pin(flat(state));
  pipeline.next();
  if (!is_last) pipeline.stage().full.wait(pipeline.parity());
  wgmma_wait();
  pin(flat(read));

  uint32_t corrections[4];
  corrector.apply(read, corrections);
  float results[2][4] = {};
  pin(flat(results));
  wgmma_begin();
  wgmma_bf16<true>(flat(state), corrections, stage.transition.decayed[0][kKeyUntilEnd][0].describe(kGroupStride), true);
  wgmma_bf16(flat(results), corrections, stage.transition.token_matrices[0].describe(0), true);
  wgmma_commit();
  load_decays(pipeline.stage().transition, decays);  // Unused after the last chunk.
  wgmma_wait();
  pin(flat(state));
  pin(flat(results));
  if (threadIdx.x % kWarpSize == 0) stage.empty.arrive();

  uint32_t outputs[4];
#pragma unroll
  for (int i = 0; i < 8; ++i) results[i / 4][i % 4] += read[2 + i / 4][i % 4];
  pack_tiles(results[0], results[1], outputs);
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
}

// By one thread.
template <int kStages>
__device__ void stream_records(const Plan& plan, const RowPlan& row, Pipeline<kStages> pipeline) {
  const ChunkRecord* record = &plan.record(row.first_chunk, own_head(plan));
  for (int i = 0; i < row.chunks; ++i, record += plan.heads, pipeline.next()) {
    Stage& stage = pipeline.stage();
    stage.empty.wait(pipeline.parity() ^ 1);
    stage.full.arrive_expecting(sizeof(Transition) + sizeof(ValueHalf));
    bulk_copy(stage.transition, record->transition, stage.full);
    bulk_copy(stage.values, record->values[own_half()], stage.full);
    // A stage is emptied after the outputs of the chunk before its own have been stored.
    if (plan.progress != nullptr && i % kProgressChunks == kProgressChunks - 1) {
      plan.progress[own_head(plan)].publish(own_half(), row.first_chunk + i - kStages);
    }
  }
}

// Through the pipeline's next chunks, of which the first has `record`.
template <int kStages>
__device__ __forceinline__ void advance_over(State& state, Pipeline<kStages>& pipeline, int chunks, ChunkRecord* record,
                                             int heads) {
  uint4* outputs = &record->values[own_half()].fragments[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize];
  pipeline.stage().full.wait(pipeline.parity());
  const unsigned stride = heads * unsigned{sizeof(ChunkRecord) / sizeof(uint4)};
  Decays decays;
  load_decays(pipeline.stage().transition, decays);
  wgmma_wait();  // Nothing is in flight, but without this the compiler puts a wait before every use of the state.
  for (int left = chunks; left > 0; --left, outputs += stride) {
    *outputs = advance(state, decays, pipeline, left == 1);
  }
}

template <int kStages>
__global__ void __launch_bounds__(kThreads, kStages == kDeepStages ? 1 : kShallowBlocksPerMultiprocessor)
    recur(const __grid_constant__ Plan plan, StateLayout layout) {
  Stage* stages = &dynamic_shared<Stage>();
  if (threadIdx.x < kStages) {
    stages[threadIdx.x].full.init(1);
    stages[threadIdx.x].empty.init(kStateWarps);
    Mbarrier::publish();
  }
  Pipeline<kStages> pipeline(stages);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();  // Only now, so that `finish` may read the plan at once.

  const RowPlan& row = plan.rows[blockIdx.x / 2 / plan.heads];
  if (uniform_warp_index() == kStateWarps) {
    if (threadIdx.x % kWarpSize == 0) stream_records(plan, row, pipeline);
    __syncwarp();
    named_barrier_sync(1, kThreads);
    if (plan.progress != nullptr) plan.progress[own_head(plan)].publish(own_half(), plan.chunk_count);
    return;
  }
  const int head = own_head(plan);
  State state = {};
  if (row.row.from) load_state(state, row, layout, head);
  int chunk = row.first_chunk;
  plan.for_each_segment(row, [&](int first, int end, const Slot& slot) {
    const int chunks = __shfl_sync(kAllLanes, ceil_div(end - first, int{kChunkTokens}), 0);  // Known to be uniform.
    if (chunks > 0) advance_over(state, pipeline, chunks, &plan.record(chunk, head), plan.heads);
    chunk += chunks;
    if (slot) store_checkpoint(state, slot, layout, head, row.row.position + end - row.row.first_token);
  });
  named_barrier_arrive(1, kThreads);
}

}  // namespace

void recur_over_chunks(const Plan& plan, StateLayout layout, cudaStream_t stream) {
  const int blocks = 2 * plan.heads * plan.row_count;
  const bool deep = blocks <= multiprocessor_count();
  // Taking all shared memory keeps `finish` to the other multiprocessors.
  const size_t shared_bytes =
      plan.progress != nullptr ? kMaxSharedBytes : (deep ? kDeepStages : kShallowStages) * sizeof(Stage);
  launch(deep ? recur<kDeepStages> : recur<kShallowStages>,
         {.grid = dim3(blocks), .block = kThreads, .shared_bytes = shared_bytes}, stream, plan, layout);
}

}  // namespace headrace::cuda::delta_rule
