// The bare operation for many tokens a row: the chunked recurrence between the caller's arrays.
#include "backend/cuda/delta_rule/operands.cuh"
#include "backend/cuda/delta_rule/prepare.cuh"

namespace headrace::cuda::delta_rule {
namespace {

struct PoolRows {
  Batch batch;
  Pool pool;
  Snapshots snapshots;

  __device__ Row row(int index) const { return load_row(batch, pool, index); }

  __device__ void list_snapshots(const Plan& plan) const {
    for (int i = threadIdx.x; i < snapshots.count; i += kPlanThreads) {
      const int64_t end = snapshots.ends[i];
      plan.snapshots[i] = {end > batch.tokens ? batch.tokens + 1 : batch.clamp_token(end), pool.at(snapshots.slots[i])};
    }
  }
};

// Each lane fetches what it will read itself.
class PoolFront {
 public:
  using Arguments = Operation;

  struct alignas(16) Weights {
    float decay_bias[kHeadSize];
  };

  struct Staging {
    uint4 runs[2][kParts][2][kWarpSize];  // [group % 2][part][token of the pair]
  };

  __device__ static void load_weights(const Operation& operation, Weights& weights) {
    if (threadIdx.x >= kHeadSize) return;
    weights.decay_bias[threadIdx.x] = DecayBias(operation.decay, blockIdx.x, threadIdx.x).widen(operation.decay);
  }

  __device__ PoolFront(const Operation& operation, const Plan& /*plan*/, const Weights& weights, Staging& staging)
      : operation_(operation),
        weights_(weights),
        staging_(staging),
        form_(operation.decay.log_rate, operation.decay.lower_bound, blockIdx.x) {}

  __device__ const DecayForm& decay_form() const { return form_; }
  __device__ Normalizer normalizer() const { return {operation_.normalize, operation_.scale}; }
  __device__ float beta(int t) const { return widen_beta(operation_, betas_[t]); }

  __device__ void enter(const Chunk& chunk) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const int token = chunk.token(2 * own_pair() + t);
#pragma unroll
      for (int part = 0; part < kParts; ++part) sources_[part][t] = part_of(operation_, Part(part), blockIdx.x)[token];
      betas_[t] = *Strided::of(operation_.beta, blockIdx.x)[token];
      if (!operation_.decay.per_channel) head_decays_[t] = *sources_[kDecay][t];
    }
  }

  __device__ void fetch(unsigned group) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part == kDecay && !operation_.decay.per_channel) break;
#pragma unroll
      for (int t = 0; t < 2; ++t) start_copy(run(group, part, t), sources_[part][t] + lane_channel(group));
    }
  }

  __device__ void decay_inputs(int group, LaneValues& inputs) const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const uint32_t both = head_decays_[t] * 0x10001U;
      const uint4 packed = operation_.decay.per_channel ? run(group, kDecay, t) : uint4{both, both, both, both};
      unpack_channels(packed, operation_.type, inputs[t]);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) inputs[t][c] += weights_.decay_bias[lane_channel(group) + c];
    }
  }

  __device__ void read(int group, LaneValues (&x)[2], uint4 (&packed_values)[2]) const {
    if (operation_.type == Type::kFloat16) return read_as<Type::kFloat16>(group, x, packed_values);
    read_as<Type::kBFloat16>(group, x, packed_values);
  }

 private:
  __device__ uint4& run(unsigned group, int part, int t) const {
    return staging_.runs[group % 2][part][t][threadIdx.x % kWarpSize];
  }

  template <Type kType>
  __device__ void read_as(int group, LaneValues (&x)[2], uint4 (&packed_values)[2]) const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      unpack_channels(run(group, kQuery, t), kType, x[kQuery][t]);
      unpack_channels(run(group, kKey, t), kType, x[kKey][t]);
      float values[kLaneChannels];
      unpack_channels(run(group, kValue, t), kType, values);
      packed_values[t] = kType == Type::kBFloat16 ? run(group, kValue, t) : pack_channels(values);
    }
  }

  const Operation& operation_;
  const Weights& weights_;
  Staging& staging_;
  DecayForm form_;
  const uint16_t* sources_[kParts][2] = {};
  uint32_t betas_[2] = {};
  uint32_t head_decays_[2] = {};
};

constexpr int kFinishWarps = 8;
constexpr int kFinishBlocksPerMultiprocessor = 4;

__device__ void finish_chunk(const Operation& operation, const Chunk& chunk, ChunkRecord& record) {
  const float scales[2] = {record.transition.query_scales[0][own_pair()],
                           record.transition.query_scales[1][own_pair()]};
  uint4 outputs[kGroups][2];
  load_outputs(record, outputs);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    if (2 * own_pair() + t >= chunk.count) return;
    uint16_t* out = output_of(operation, chunk.first + 2 * own_pair() + t, blockIdx.x);
    const auto scale = [&](uint32_t pair) {
      return pack(scales[t] * unpack_bf16(pair).x, scales[t] * unpack_bf16(pair).y, operation.type);
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4 run = outputs[group][t];
      *reinterpret_cast<uint4*>(out + lane_channel(group)) = {scale(run.x), scale(run.y), scale(run.z), scale(run.w)};
    }
  }
}

__global__ void __launch_bounds__(kFinishWarps* kWarpSize, kFinishBlocksPerMultiprocessor)
    finish(const __grid_constant__ Operation operation, const __grid_constant__ Plan plan) {
  plan.for_each_finished_chunk(
      [&](const Chunk& chunk, ChunkRecord& record) { finish_chunk(operation, chunk, record); });
}

}  // namespace

size_t prefill_workspace_bytes(int heads, int rows, int tokens, int snapshots) {
  Carver carver;
  Plan::carve(carver, heads, rows, tokens, snapshots);
  return carver.bytes();
}

void prefill(const Operation& operation, const Snapshots& snapshots, void* workspace, cudaStream_t stream) {
  const Batch& batch = operation.batch;
  if (batch.rows == 0) return;
  Carver carver(workspace);
  const Plan plan = Plan::carve(carver, operation.heads, batch.rows, batch.tokens, snapshots.count);
  launch(plan_chunks<PoolRows>, {.grid = 1, .block = kPlanThreads}, stream, PoolRows{batch, operation.pool, snapshots},
         plan);
  prepare_chunks<PoolFront>(operation, plan, stream);
  recur_over_chunks(plan, StateLayout::of(operation.pool), stream);
  launch(finish,
         {.grid = plan.finish_grid(kFinishWarps, kFinishBlocksPerMultiprocessor), .block = kFinishWarps * kWarpSize},
         stream, operation, plan);
}

}  // namespace headrace::cuda::delta_rule
