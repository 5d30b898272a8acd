// What a block of the bare decode does with its slice of one head of one row, down to the addresses.
//
// Working that out takes longer than doing it, so it is done while the kernels before still run. They may yet change
// the indices, the rings and the weights, so a job comes with the words of memory that it assumes.
#pragma once

#include "backend/cuda/delta_rule/pool_tokens.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"

namespace headrace::cuda::delta_rule {

using PoolSlice = StateSlice<4>;

struct alignas(16) Assumption {
  const int* address;  // Or null.
  int value;

  __device__ static Assumption read(const int* address) { return {address, address != nullptr ? __ldcg(address) : 0}; }
};

struct alignas(16) SliceJob {
  // Of `assumptions`: two for each of the row's entries, and then these.
  enum Lane { kLogRate = kWarpSize - 2, kRingHeader };

  TokenSources sources;
  const std::byte* from;  // The head's checkpoint, or null.
  const Record* pending;
  uint16_t* out;
  int count, lag;
  HeadWrites writes;
  uint32_t* readers;  // Of a ring that the row both reads and empties, or null.
  Assumption assumptions[kWarpSize];

  __device__ float log_rate() const { return __int_as_float(assumptions[kLogRate].value); }

  // By one warp. Batch::has_state is no assumption: with it, the kernels before must have ended.
  __device__ void plan(const Operation& operation, int index) {
    const int head = PoolSlice::head();
    const int lane = lane_index();
    const float* log_rates = operation.decay.log_rate;
    const int* address = entry_word(operation.batch, index);
    if (lane == kLogRate && log_rates != nullptr) address = reinterpret_cast<const int*>(log_rates + head);
    Assumption assumption = Assumption::read(address);
    HeadRow row{gather_row(operation, index, assumption.value)};
    if (row.from.rings != nullptr) {
      const Ring& ring = row.from.rings[head];
      const auto header = Assumption::read(&ring.position);
      if (lane == kRingHeader) assumption = header;
      row.lag = row.pending_after(header.value);
      if (lane == 0 && row.lag > 0 && PoolSlice::first_value() == 0)
        prefetch_to_l2(ring.records, row.lag * sizeof(Record));
    }
    assumptions[lane] = assumption;
    if (lane == 0) resolve(operation, row, head);
  }

 private:
  enum Entry { kStart, kEnd, kRead, kWrite, kPosition, kEntries };

  __device__ static Indices array_of(const Batch& batch, int entry) {
    if (entry <= kEnd) return batch.starts;
    return entry == kRead ? batch.read : (entry == kWrite ? batch.write : batch.positions);
  }

  // The lane's half of one of the row's entries, or null.
  __device__ static const int* entry_word(const Batch& batch, int index) {
    const int entry = lane_index() / 2;
    const int half = lane_index() % 2;
    const Indices array = array_of(batch, entry);
    if (entry >= kEntries || !array || (half == 1 && !array.wide)) return nullptr;
    return static_cast<const int*>(array.data) + (index + (entry == kEnd ? 1 : 0)) * (array.wide ? 2 : 1) + half;
  }

  __device__ static Row gather_row(const Operation& operation, int index, int word) {
    const Batch& batch = operation.batch;
    const auto entry = [&](Entry i) {
      const int low = __shfl_sync(kAllLanes, word, 2 * i);
      const int high = __shfl_sync(kAllLanes, word, 2 * i + 1);
      return array_of(batch, i).wide ? int64_t{high} << 32 | static_cast<uint32_t>(low) : low;
    };
    const bool has_state = batch.has_state == nullptr || batch.has_state[index] != 0;
    return batch.row(operation.pool, index,
                     {entry(kStart), entry(kEnd), entry(kRead), entry(kWrite), entry(kPosition), has_state});
  }

  __device__ void resolve(const Operation& operation, const HeadRow& row, int head) {
    const StateLayout layout = StateLayout::of(operation.pool);
    const auto planned = HeadWrites::of(row, layout, head);
    sources = {operation, head, row.first_token};
    from = row.from ? layout.state(row.from, head) : nullptr;
    pending = row.lag > 0 ? row.from.rings[head].records : nullptr;
    out = output_of(operation, row.first_token, head);
    count = row.token_count;
    lag = row.lag;
    writes = planned;
    readers = planned.emptied != nullptr && row.from.rings == row.to.rings ? &planned.emptied->readers : nullptr;
  }
};

}  // namespace headrace::cuda::delta_rule
