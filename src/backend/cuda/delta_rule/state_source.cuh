// Two ways to give the states of a batch to blocks: one for latency, and one for reading at full bandwidth.
#pragma once

#include <algorithm>

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/recurrence.cuh"

namespace headrace::cuda::delta_rule {

// Several blocks share one head of one row, and split it along the values.
template <int kValues>
struct StateSlice {
  static constexpr int kBlocks = 4;
  static constexpr int kOwned = kHeadSize / kBlocks;
  using Tile = StateTile<kValues, 2>;
  static constexpr int kThreads = kOwned / kValues * Tile::kLanes;

  static dim3 grid(int heads, int rows) { return dim3(heads * kBlocks, rows); }
  __device__ static int head() { return blockIdx.x / kBlocks; }
  __device__ static unsigned rank() { return blockIdx.x % kBlocks; }
  __device__ static int first_value() { return rank() * kOwned; }
};

// A block has a multiprocessor to itself, and takes one head of row after row. Where most states are
// only read, it is fastest to fetch one row ahead, and to let it leave the L2 cache first.
class RowStream {
 public:
  using Tile = StateTile<4, 1>;
  static constexpr int kThreads = kHeadSize / 4 * Tile::kLanes;

  static constexpr int kMostRows = 128;  // Of a block.
  static constexpr int kStages = 2;

  struct alignas(128) Stage {
    float state[kStateValues];
    Record records[kRingTokens];
    Mbarrier arrived;
  };

  struct Shared {
    Stage stages[kStages];
    HeadRow rows[kMostRows];
  };

  static dim3 grid(int heads, int rows) {
    return dim3(heads, std::min(rows, std::max(multiprocessor_count() / heads, ceil_div(rows, kMostRows))));
  }
  __device__ static int head() { return blockIdx.x; }

  // By the whole block, from a function that gives a Row for an index.
  template <typename RowAt>
  __device__ RowStream(Shared& shared, int rows, StateLayout layout, const RowAt& row_at)
      : shared_(shared), layout_(layout), count_(ceil_div(rows - blockIdx.y, gridDim.y)) {
    const int i = threadIdx.x;
    if (i < count_) {
      const Row row = row_at(index(i));
      shared.rows[i] = {row, row.pending(head())};
    }
    if (i == 0) {
      for (Stage& stage : shared.stages) stage.arrived.init(1);
      Mbarrier::publish();
      fetch(0);
    }
    __syncthreads();
  }

  __device__ int count() const { return count_; }
  __device__ static int index(int i) { return blockIdx.y + i * gridDim.y; }
  __device__ const HeadRow& row(int i) const { return shared_.rows[i]; }

  // For each row in turn, dead ones too: loads the state and replays its records. It then also goes to `checkpoint`
  // unless that is null, by way of the stage, so that no warp waits for the stores. Synchronises the block.
  __device__ void take(int i, Tile& state, std::byte* checkpoint) {
    Stage& stage = shared_.stages[i % kStages];
    stage.arrived.wait(i / kStages % 2);
    if (is_copier() && i + 1 < count_) {
      wait_for_bulk_stores();
      fetch(i + 1);
    }
    if (row(i).from) {
      state.load(stage.state, layout_.type);
      state.replay(stage.records, row(i).lag);
    } else {
      state.clear();
    }
    if (checkpoint != nullptr) {
      state.write(stage.state, layout_.type);
      publish_to_bulk_stores();
    }
    __syncthreads();
    if (is_copier() && checkpoint != nullptr) bulk_store(checkpoint, stage.state, state_bytes());
  }

  // Before the block ends.
  __device__ void finish() const {
    if (is_copier()) wait_for_bulk_stores();
  }

 private:
  __device__ static bool is_copier() { return threadIdx.x == kThreads - 1; }
  __device__ uint32_t state_bytes() const { return kStateValues * bytes_of(layout_.type); }

  __device__ void fetch(int i) {
    Stage& stage = shared_.stages[i % kStages];
    const Slot from = row(i).from;
    const uint32_t record_bytes = row(i).lag * sizeof(Record);
    stage.arrived.arrive_expecting((from ? state_bytes() : 0) + record_bytes);
    if (from) {
      bulk_copy(stage.state, layout_.state(from, head()), state_bytes(), stage.arrived, CachePolicy::kEvictFirst);
    }
    if (record_bytes > 0) bulk_copy(stage.records, from.rings[head()].records, record_bytes, stage.arrived);
  }

  Shared& shared_;
  StateLayout layout_;
  int count_;
};

}  // namespace headrace::cuda::delta_rule
