// Two ways to bring a head's state into a block's registers, with its pending records replayed: one for latency and one
// for bandwidth. Each is made by the whole block from a function that gives a Row for an index.
#pragma once

#include <algorithm>

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/recurrence.cuh"

namespace headrace::cuda::delta_rule {

// A cluster takes one head of one row, and splits it along the values.
class SingleRow {
 public:
  static constexpr int kCluster = 4;
  static constexpr int kOwned = kHeadSize / kCluster;
  using Tile = StateTile<2>;
  static constexpr int kStateThreads = kOwned / 2 * Tile::kLanes;  // Any further threads get no state.

  struct alignas(16) Shared {
    Ring ring;
    Barrier arrived;
  };

  static dim3 grid(int heads, int rows) { return dim3(heads * kCluster, rows); }
  __device__ static int head() { return blockIdx.x / kCluster; }
  __device__ static int first_value() { return blockIdx.x % kCluster * kOwned; }

  // All records are fetched, so as not to wait for their number.
  template <typename RowAt>
  __device__ SingleRow(Shared& shared, int /*rows*/, StateLayout layout, const RowAt& row_at, Tile& state)
      : shared_(shared), row_{row_at(blockIdx.y)} {
    if (threadIdx.x == 0 && row_.from.rings != nullptr) {
      shared.arrived.initialize(1);
      shared.arrived.arrive_expecting(sizeof(Ring));
      bulk_copy(shared.ring, row_.from.rings[head()], shared.arrived);
    }
    state.clear();
    if (row_.from && threadIdx.x < kStateThreads) state.load(layout.state(row_.from, head()), layout.type);
  }

  __device__ int count() const { return 1; }
  __device__ int index(int /*i*/) const { return blockIdx.y; }
  __device__ const HeadRow& row(int /*i*/) const { return row_; }

  // Synchronises the block, and then the cluster, whose blocks have then all read the ring.
  __device__ void take(int /*i*/, Tile& state) {
    __syncthreads();
    if (row_.from.rings != nullptr) {
      shared_.arrived.wait(0);
      row_.lag = row_.pending_in(shared_.ring);
    }
    cluster_arrive();
    if (threadIdx.x < kStateThreads) state.replay(shared_.ring.records, row_.lag);
    cluster_wait();
  }

 private:
  Shared& shared_;
  HeadRow row_;
};

// A block has a multiprocessor to itself, and takes one head of row after row.
//
// With rings most states are only read, and it is fastest to fetch one row ahead and let it leave the L2 cache first.
// Without them each is written back, and it is fastest to fetch two rows ahead in the ordinary way.
class RowStream {
 public:
  static constexpr int kCluster = 1;
  static constexpr int kOwned = kHeadSize;
  using Tile = StateTile<4>;
  static constexpr int kStateThreads = kOwned / 4 * Tile::kLanes;

  static constexpr int kMostRows = 128;  // Of a block.
  static constexpr int kStages = 2;

  struct alignas(128) Stage {
    float state[kStateValues];
    Record records[kRingTokens];
    Barrier arrived;
  };

  struct Shared {
    Stage stages[kStages];
    HeadRow rows[kMostRows];
  };

  static dim3 grid(int heads, int rows) {
    return dim3(heads, std::min(rows, std::max(multiprocessor_count() / heads, ceil_div(rows, kMostRows))));
  }
  __device__ static int head() { return blockIdx.x; }
  __device__ static int first_value() { return 0; }

  template <typename RowAt>
  __device__ RowStream(Shared& shared, int rows, StateLayout layout, const RowAt& row_at, Tile& /*state*/)
      : shared_(shared), layout_(layout), count_(ceil_div(rows - blockIdx.y, gridDim.y)) {
    const int i = threadIdx.x;
    if (i < count_) shared.rows[i] = HeadRow::of(row_at(index(i)), head());
    if (i < kStages) shared.stages[i].arrived.initialize(1);
    if (i < (layout.has_rings ? 1 : kStages)) fetch(i);
    __syncthreads();
  }

  __device__ int count() const { return count_; }
  __device__ int index(int i) const { return blockIdx.y + i * gridDim.y; }
  __device__ const HeadRow& row(int i) const { return shared_.rows[i]; }

  // For each row in turn, dead ones too. Synchronises the block.
  __device__ void take(int i, Tile& state) {
    Stage& stage = shared_.stages[i % kStages];
    stage.arrived.wait(i / kStages % 2);
    const bool fetches = threadIdx.x == kStateThreads - 1;
    if (fetches && layout_.has_rings) fetch(i + 1);
    if (row(i).from) {
      state.load(stage.state, layout_.type);
      state.replay(stage.records, row(i).lag);
    } else {
      state.clear();
    }
    __syncthreads();
    if (fetches && !layout_.has_rings) fetch(i + kStages);
  }

 private:
  __device__ void fetch(int i) {
    if (i >= count_) return;
    Stage& stage = shared_.stages[i % kStages];
    const Slot from = row(i).from;
    const uint32_t state_bytes = from ? kStateValues * bytes_of(layout_.type) : 0;
    const uint32_t record_bytes = row(i).lag * sizeof(Record);
    stage.arrived.arrive_expecting(state_bytes + record_bytes);
    if (from && layout_.has_rings) bulk_stream(stage.state, layout_.state(from, head()), state_bytes, stage.arrived);
    if (from && !layout_.has_rings) bulk_copy(stage.state, layout_.state(from, head()), state_bytes, stage.arrived);
    if (record_bytes > 0) bulk_copy(stage.records, from.rings[head()].records, record_bytes, stage.arrived);
  }

  Shared& shared_;
  StateLayout layout_;
  int count_;
};

}  // namespace headrace::cuda::delta_rule
