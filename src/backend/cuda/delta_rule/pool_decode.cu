// The bare operation for a few tokens a row, which pass through shared memory in rounds.
#include "backend/cuda/delta_rule/pool_tokens.cuh"
#include "backend/cuda/delta_rule/state_source.cuh"

namespace headrace::cuda::delta_rule {
namespace {

using Slice = StateSlice<4>;
constexpr int kResidentSlices = 6;  // On a multiprocessor.

// Takes the state through a round's tokens, of which the first has `out`, `records` and `kept`.
template <typename Tile, typename After>
__device__ void advance_round(const Operation& operation, Tile& state, const Token* tokens, int count, uint16_t* out,
                              Record* records, const After& after) {
  out = in_global(out) + state.own_value();
  const auto emit = [&](int /*t*/, float output) {
    *out = pack(output, 0, operation.type);
    out += operation.out.stride;
  };
  state.advance(tokens, count, {operation.normalize, operation.scale}, records, emit, after);
}

// A word or a byte of memory, and what it held when it was read.
struct alignas(16) Assumption {
  const void* address = nullptr;
  bool is_byte = false;
  int value = 0;

  __device__ int read() const {
    int actual = 0;
    if (address != nullptr && !is_byte) actual = __ldcg(static_cast<const int*>(address));
    if (address != nullptr && is_byte) actual = __ldcg(static_cast<const uint8_t*>(address));
    return actual;
  }
};

// Batch::row() by a warp, whose first lanes each read one word of the row's entries.
__device__ Row assume_row(const Batch& batch, const Pool& pool, int index, Assumption& assumption) {
  enum Entry { kStart, kEnd, kRead, kWrite, kPosition, kHasState };
  const auto array_of = [&](int entry) {
    return entry <= kEnd ? batch.starts : entry == kRead ? batch.read : entry == kWrite ? batch.write : batch.positions;
  };
  const int own = threadIdx.x % kWarpSize / 2;
  const int half = threadIdx.x % 2;
  if (const Indices array = array_of(own); own < kHasState && array && (array.wide || half == 0)) {
    assumption.address =
        static_cast<const int*>(array.data) + (index + (own == kEnd ? 1 : 0)) * (array.wide ? 2 : 1) + half;
  }
  if (own == kHasState && batch.has_state != nullptr) assumption = {batch.has_state + index, true};
  assumption.value = assumption.read();
  const auto word = [&](int lane) { return __shfl_sync(kAllLanes, assumption.value, lane); };
  const auto entry = [&](int i) {
    const int low = word(2 * i);
    const int high = word(2 * i + 1);
    return array_of(i).wide ? int64_t{high} << 32 | static_cast<uint32_t>(low) : low;
  };
  return batch.row(pool, index,
                   {entry(kStart), entry(kEnd), entry(kRead), entry(kWrite), entry(kPosition),
                    word(2 * kHasState) != 0 || batch.has_state == nullptr});
}

// A slice's work, down to its addresses. One warp works it out, and it holds as long as the assumptions do.
struct alignas(16) SliceJob {
  TokenSources sources;
  const std::byte* from;
  const Record* pending;
  uint16_t* out;
  int count, lag;
  HeadWrites writes;
  uint32_t* readers;  // Of a ring that the row both reads and empties.
};

template <int kTokens>
struct SliceShared {
  SliceJob job;
  Assumption assumptions[kWarpSize];
  Mbarrier arrived;
  std::byte* kept[kTokens];
  Token tokens[kTokens];
  Record pending[kRingTokens];  // Left out for a pool without rings.
};

// By one warp, which also starts to bring the state into the L2 cache.
__device__ void plan_slice(const Operation& operation, SliceJob& job, Assumption* assumptions) {
  const int head = Slice::head();
  const unsigned lane = threadIdx.x % kWarpSize;
  const StateLayout layout = StateLayout::of(operation.pool);
  Assumption assumption;
  HeadRow row{assume_row(operation.batch, operation.pool, blockIdx.y, assumption)};
  const std::byte* from = row.from ? layout.state(row.from, head) : nullptr;
  const Ring* ring = row.from.rings != nullptr ? row.from.rings + head : nullptr;
  const int value_bytes = kHeadSize * bytes_of(layout.type);
  if (lane == 0 && from != nullptr)
    prefetch_to_l2(from + Slice::first_value() * value_bytes, Slice::kOwned * value_bytes);
  if (ring != nullptr) {
    Assumption header{&ring->position};
    header.value = header.read();
    if (lane == kWarpSize - 1) assumption = header;
    row.lag = row.pending_after(header.value);
    if (lane == 0 && row.lag > 0 && Slice::first_value() == 0) prefetch_to_l2(ring->records, row.lag * sizeof(Record));
  }
  assumptions[lane] = assumption;
  if (lane != 0) return;
  const auto writes = HeadWrites::of(row, layout, head);
  const bool empties = writes.header != nullptr && row.from.rings == row.to.rings;
  job = {{operation, head, row.first_token},
         from,
         row.lag > 0 ? ring->records : nullptr,
         output_of(operation, row.first_token, head),
         row.token_count,
         row.lag,
         writes,
         empties ? &row.to.rings[head].readers : nullptr};
}

// Until the kernels before this one have ended, they may still change the indices and the rings. So the job that is
// planned before then is a guess, which is checked while its state and tokens are already on their way.
template <int kTokens>
__global__ void __launch_bounds__(Slice::kThreads, kResidentSlices)
    decode_slices(const __grid_constant__ Operation operation, const __grid_constant__ TokenStates token_states) {
  auto& shared = dynamic_shared<SliceShared<kTokens>>();
  const SliceJob& job = shared.job;
  const int warp = uniform_warp_index();
  const bool keeps = token_states.tokens > 0;
  if (threadIdx.x == kWarpSize) {
    shared.arrived.init(1);
    Mbarrier::publish();
  }
  Slice::Tile state(Slice::first_value());
  TokenMaker<kTokens> maker(operation);
  const auto make_round = [&](int first) {
    if (keeps && threadIdx.x < kTokens) {
      shared.kept[threadIdx.x] =
          token_states.at(operation.pool, operation.heads, blockIdx.y, first + threadIdx.x, Slice::head());
    }
    maker.make(shared.tokens);
  };

  for (int attempt = 0;; ++attempt) {
    if (warp == 0) plan_slice(operation, shared.job, shared.assumptions);
    __syncthreads();
    const Assumption assumed = shared.assumptions[threadIdx.x % kWarpSize];
    const TokenSources sources = job.sources;
    const std::byte* from = job.from;
    const int count = job.count;
    const uint32_t pending_bytes = job.lag * sizeof(Record);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    maker.load(sources, 0, count);
    maker.load_weights(Slice::head());
    const int actual = assumed.read();
    state.clear();
    if (from != nullptr) state.load(in_global(from), operation.pool.type);
    if (warp == 1 && elect_one()) {
      shared.arrived.arrive_expecting(pending_bytes);
      if (pending_bytes > 0) bulk_copy(shared.pending, job.pending, pending_bytes, shared.arrived);
    }
    make_round(0);
    shared.arrived.wait(attempt % 2);
    if (__syncthreads_and(actual == assumed.value)) break;
  }

  // One of the head's blocks writes what they have in common: where that matters, the last to have read the ring.
  unsigned turn = threadIdx.x == 0 ? blockIdx.x % Slice::kBlocks : 0;
  if (threadIdx.x == 0 && job.readers != nullptr) turn = atomicInc(in_global(job.readers), Slice::kBlocks - 1);
  state.replay(shared.pending, job.lag);
  state.store(job.writes.before, operation.pool.type);
  const int total = __shfl_sync(kAllLanes, job.count, 0);  // Known to be uniform.
  for (int first = 0;;) {
    const int count = min(total - first, kTokens);
    Record* records = job.writes.records != nullptr ? job.writes.records + first : nullptr;
    advance_round(operation, state, shared.tokens, count, job.out + first * operation.out.stride, records, [&](int t) {
      if (keeps) state.store(shared.kept[t], operation.pool.type);
    });
    if (records != nullptr && warp == 0 && __any_sync(kAllLanes, turn == Slice::kBlocks - 1)) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t < count) record_keys(shared.tokens[t], records[t]);
      }
    }
    first += kTokens;
    if (first >= total) break;
    maker.load(job.sources, first, total - first);
    __syncthreads();
    make_round(first);
    __syncthreads();
  }
  state.store(job.writes.after, operation.pool.type);
  if (turn == Slice::kBlocks - 1) job.writes.write_header();
}

constexpr int kStreamTokens = RowStream::kThreads / kHeadSize;

struct StreamShared {
  RowStream::Shared source;
  Token rounds[2][kStreamTokens];  // A warp can be one round ahead of another.
};

// The kernels before this one may still be changing the indices and the state, so what is found here is only a hint.
__device__ void prefetch_first_row(const Operation& operation) {
  const Indices read = operation.batch.read;
  const int row = RowStream::index(0);
  const Slot slot =
      operation.pool.at(read ? load_from_l2(static_cast<const int*>(read.data) + row * (read.wide ? 2 : 1)) : row);
  if (!slot) return;
  prefetch_to_l2(StateLayout::of(operation.pool).state(slot, RowStream::head()),
                 kStateValues * bytes_of(operation.pool.type));
  prefetch_to_l2(slot.rings + RowStream::head(), sizeof(Ring));
}

// The inputs of one round are on their way while the state takes the round before.
__global__ void __launch_bounds__(RowStream::kThreads, 1) decode_streams(const __grid_constant__ Operation operation) {
  auto& shared = dynamic_shared<StreamShared>();
  if (threadIdx.x == 0) prefetch_first_row(operation);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int head = RowStream::head();
  const int warp = uniform_warp_index();
  const int own_token = warp / (kHeadSize / kWarpSize);
  const StateLayout layout = StateLayout::of(operation.pool);
  RowStream::Tile state(0);
  RowStream source(shared.source, operation.batch.rows, layout,
                   [&](int i) { return load_row(operation.batch, operation.pool, i); });
  TokenMaker<1> maker(operation);
  const TokenSources sources(operation, head, own_token);
  const auto load = [&](const Row& row, int first) {
    maker.load(sources, row.first_token + first, row.token_count - first - own_token);
  };
  load(source.row(0), 0);
  maker.load_weights(head);

  unsigned rounds = 0;
  for (int i = 0; i < source.count(); ++i) {
    const HeadRow& row = source.row(i);
    const auto writes = HeadWrites::of(row, layout, head);
    for (int first = 0; first == 0 || first < row.token_count; first += kStreamTokens) {
      const int count = min(row.token_count - first, kStreamTokens);
      Token* tokens = shared.rounds[rounds++ % 2];
      if (own_token < count) maker.make(tokens + own_token);
      if (first + kStreamTokens < row.token_count) {
        load(row, first + kStreamTokens);
      } else if (i + 1 < source.count()) {
        load(source.row(i + 1), 0);
      }
      if (first == 0) {
        source.take(i, state);
        state.store(writes.before, layout.type);
      } else {
        __syncthreads();
      }
      Record* records = writes.records != nullptr ? writes.records + first : nullptr;
      if (records != nullptr && warp < count) record_keys(tokens[warp], records[warp]);
      advance_round(operation, state, tokens, count, output_of(operation, row.first_token + first, head), records,
                    [](int) {});
    }
    state.store(writes.after, layout.type);
    if (threadIdx.x == 0) writes.write_header();
  }
}

template <int kTokens>
void launch_slices(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  launch(decode_slices<kTokens>,
         {.grid = Slice::grid(operation.heads, operation.batch.rows),
          .block = Slice::kThreads,
          .shared_bytes = sizeof(SliceShared<kTokens>) - (operation.pool.rings != nullptr ? 0 : sizeof(Ring::records))},
         stream, operation, token_states);
}

}  // namespace

void decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  const Batch& batch = operation.batch;
  const bool many = batch.rows * operation.heads * Slice::kBlocks > kResidentSlices * multiprocessor_count();
  if (many && operation.pool.rings != nullptr && token_states.tokens == 0) {
    launch(decode_streams,
           {.grid = RowStream::grid(operation.heads, batch.rows),
            .block = RowStream::kThreads,
            .shared_bytes = sizeof(StreamShared)},
           stream, operation);
  } else {
    (batch.tokens <= batch.rows ? launch_slices<1> : launch_slices<4>)(operation, token_states, stream);
  }
}

}  // namespace headrace::cuda::delta_rule
