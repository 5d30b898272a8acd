// The bare operation for a few tokens a row, which pass through shared memory in rounds.
#include "backend/cuda/delta_rule/slice_job.cuh"

namespace headrace::cuda::delta_rule {
namespace {

// Takes the state through a round's tokens, of which the first has `out` and `records`.
template <int kTokens, typename Tile, typename After>
__device__ void advance_round(const Operation& operation, Tile& state, const Token* tokens, int count, uint16_t* out,
                              Record* records, const After& after) {
  const auto emit = [&](int t, float output) {
    in_global(out)[t * operation.out.stride + state.own_value()] = pack(output, 0, operation.type);
  };
  state.template advance<kTokens>(tokens, count, {operation.normalize, operation.scale}, records, emit, after);
}

// Only a hint, since the kernels before this one may still be changing the indices.
__device__ Slot likely_slot(const Operation& operation, int row) {
  const Indices read = operation.batch.read;
  return operation.pool.at(read ? load_from_l2(static_cast<const int*>(read.data) + row * (read.wide ? 2 : 1)) : row);
}

__device__ void prefetch_slice(const Operation& operation, const Slot& slot) {
  if (!slot) return;
  const int bytes = PoolSlice::kOwned * kHeadSize * bytes_of(operation.pool.type);
  prefetch_to_l2(StateLayout::of(operation.pool).state(slot, PoolSlice::head()) + PoolSlice::rank() * bytes, bytes);
  if (slot.rings != nullptr && PoolSlice::rank() == 0) {
    prefetch_to_l2(slot.rings + PoolSlice::head(), offsetof(Ring, records));
  }
}

template <int kTokens>
struct SliceShared {
  SliceJob job;
  Slot later;  // Of a row in the second wave.
  Mbarrier arrived;
  std::byte* kept[kTokens];  // Where the state after each token goes, if anywhere.
  Token tokens[kTokens];
  Record pending[kRingTokens];  // Left out for a pool without rings.
};

// A grid's blocks that are resident together. The first wave starts all at once, and memory would stand idle while it
// computes, so some of its rows fetch for the rows after it.
struct Waves {
  int rows;      // Of one wave.
  int fetching;  // Of the first wave's rows.
};

// One block's slice, from the plan to the last write.
template <int kTokens, bool kKeeps>
class SliceDecoder {
 public:
  __device__ SliceDecoder(const Operation& operation, const TokenStates& token_states)
      : operation_(operation), token_states_(token_states), maker_(operation) {}

  // Brings in the state, its pending records and the first round, while it checks the job's assumptions.
  __device__ void fetch(Waves waves) {
    if (threadIdx.x == 2 * kWarpSize) prefetch_slice(operation_, likely_slot(operation_, blockIdx.y));
    const bool fetches_later = threadIdx.x == 3 * kWarpSize && blockIdx.y < waves.fetching;
    if (fetches_later) shared_.later = likely_slot(operation_, blockIdx.y + waves.rows);
    if (warp_ == 1 && elect_one()) {
      shared_.arrived.init(1);
      Mbarrier::publish();
    }
    if (operation_.batch.has_state != nullptr) wait_for_earlier_kernels();
    for (int attempt = 0;; ++attempt) {
      if (warp_ == 0) shared_.job.plan(operation_, blockIdx.y);
      __syncthreads();
      const Assumption assumed = warp_ == 0 ? job().assumptions[lane_index()] : Assumption{};
      const TokenSources sources = job().sources;
      const std::byte* from = job().from;
      const int count = job().count;
      wait_for_earlier_kernels();
      let_next_kernel_start();

      const int actual = Assumption::read(assumed.address).value;
      maker_.load(sources, 0, count);
      const DecayBias bias(operation_.decay, PoolSlice::head(), maker_.channel());
      if (warp_ == 1 && elect_one()) request_pending();
      state_.clear();
      if (from != nullptr) state_.load(in_global(from), operation_.pool.type);
      if (fetches_later) prefetch_slice(operation_, shared_.later);
      make_round(0, bias);
      shared_.arrived.wait(attempt % 2);
      // The vote shows the compiler that the whole warp goes the same way.
      if (__all_sync(kAllLanes, __syncthreads_and(actual == assumed.value))) break;
    }
  }

  __device__ void run() {
    // One of the head's blocks writes what they have in common: where that matters, the last to have read the ring.
    constexpr unsigned kLast = PoolSlice::kBlocks - 1;
    unsigned turn = threadIdx.x == 0 ? PoolSlice::rank() : 0;
    if (threadIdx.x == 0 && job().readers != nullptr) turn = atomicInc(in_global(job().readers), kLast);
    const HeadWrites& writes = job().writes;
    state_.replay(shared_.pending, job().lag);
    state_.store(writes.before, operation_.pool.type);
    for (int first = 0;;) {
      const int count = min(job().count - first, kTokens);
      Record* records = writes.records != nullptr ? writes.records + first : nullptr;
      const auto keep = [&](int t) {
        if (kKeeps) state_.store(shared_.kept[t], operation_.pool.type);
      };
      advance_round<kTokens>(operation_, state_, shared_.tokens, count, job().out + first * operation_.out.stride,
                             records, keep);
      if (records != nullptr && warp_ == 0 && __any_sync(kAllLanes, turn == kLast)) {
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          if (t < count) record_keys(shared_.tokens[t], records[t]);
        }
      }
      first += kTokens;
      if (first >= job().count) break;
      fetch_round(first);
    }
    state_.store(writes.after, operation_.pool.type);
    if (turn == kLast) writes.write_header();
  }

 private:
  __device__ const SliceJob& job() const { return shared_.job; }

  __device__ void request_pending() {
    const uint32_t bytes = job().lag * sizeof(Record);
    const Record* pending = job().pending;
    shared_.arrived.arrive_expecting(bytes);
    if (bytes > 0) bulk_copy(shared_.pending, pending, bytes, shared_.arrived);
  }

  __device__ void make_round(int first, DecayBias bias) {
    const int t = lane_index();
    if (kKeeps && warp_ == 3 && t < kTokens) {
      shared_.kept[t] = token_states_.at(operation_.pool, operation_.heads, blockIdx.y, first + t, PoolSlice::head());
    }
    maker_.make({operation_.decay, job().log_rate()}, bias, shared_.tokens);
  }

  __device__ void fetch_round(int first) {
    maker_.load(job().sources, first, job().count - first);
    const DecayBias bias(operation_.decay, PoolSlice::head(), maker_.channel());
    __syncthreads();
    make_round(first, bias);
    __syncthreads();
  }

  const Operation& operation_;
  const TokenStates& token_states_;
  SliceShared<kTokens>& shared_ = dynamic_shared<SliceShared<kTokens>>();
  int warp_ = uniform_warp_index();
  PoolSlice::Tile state_{PoolSlice::first_value()};
  TokenMaker<kTokens> maker_;
};

// On a multiprocessor.
HEADRACE_PORTABLE constexpr int resident_slices(bool keeps) { return keeps ? 5 : 6; }

// For few rows, and for many that write as much as they read: memory is fastest when taken in the order of addresses.
template <int kTokens, bool kKeeps>
__global__ void __launch_bounds__(PoolSlice::kThreads, resident_slices(kKeeps))
    decode_slices(const __grid_constant__ Operation operation, const __grid_constant__ TokenStates token_states,
                  Waves waves) {
  SliceDecoder<kTokens, kKeeps> decoder(operation, token_states);
  decoder.fetch(waves);
  decoder.run();
}

constexpr int kStreamTokens = RowStream::kThreads / kHeadSize;

struct StreamShared {
  RowStream::Shared source;
  Token rounds[2][kStreamTokens];  // A warp can be one round ahead of another.
};

__device__ void prefetch_first_row(const Operation& operation) {
  const Slot slot = likely_slot(operation, RowStream::index(0));
  if (!slot) return;
  prefetch_to_l2(StateLayout::of(operation.pool).state(slot, RowStream::head()),
                 kStateValues * bytes_of(operation.pool.type));
  if (slot.rings != nullptr) prefetch_to_l2(slot.rings + RowStream::head(), sizeof(Ring));
}

// For many rows that mostly read. The inputs of one round are on their way while the state takes the round before.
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
  const DecayForm form(operation.decay.log_rate, operation.decay.lower_bound, head);
  const DecayBias bias(operation.decay, head, maker.channel());

  unsigned rounds = 0;
  for (int i = 0; i < source.count(); ++i) {
    const HeadRow& row = source.row(i);
    const auto writes = HeadWrites::of(row, layout, head);
    for (int first = 0; first == 0 || first < row.token_count; first += kStreamTokens) {
      const int count = min(row.token_count - first, kStreamTokens);
      Token* tokens = shared.rounds[rounds++ % 2];
      if (own_token < count) maker.make(form, bias, tokens + own_token);
      if (first + kStreamTokens < row.token_count) {
        load(row, first + kStreamTokens);
      } else if (i + 1 < source.count()) {
        load(source.row(i + 1), 0);
      }
      if (first == 0) {
        source.take(i, state, writes.before);
      } else {
        __syncthreads();
      }
      Record* records = writes.records != nullptr ? writes.records + first : nullptr;
      if (records != nullptr && warp < count) record_keys(tokens[warp], records[warp]);
      advance_round<kStreamTokens>(operation, state, tokens, count, output_of(operation, row.first_token + first, head),
                                   records, [](int) {});
    }
    state.store(writes.after, layout.type);
    if (threadIdx.x == 0) writes.write_header();
  }
  source.finish();
}

template <int kTokens>
void launch_slices(const Operation& operation, const TokenStates& token_states, int blocks_each, cudaStream_t stream) {
  const bool keeps = token_states.tokens > 0;
  const int rows = operation.batch.rows;
  size_t shared_bytes = sizeof(SliceShared<kTokens>) - (operation.pool.rings != nullptr ? 0 : sizeof(Ring::records));
  // Blocks go wherever there is room first. Unless there is room for all beside the kernel before, shared memory limits
  // each multiprocessor to its even share of a wave.
  const int wave_count = ceil_div(blocks_each, resident_slices(keeps));
  const int resident = ceil_div(blocks_each, wave_count);
  if (resident < resident_slices(keeps) && 2 * resident >= resident_slices(keeps)) {
    shared_bytes = round_up(kMaxSharedBytes / (resident + 1), 1024);
  }
  const int wave_rows = resident * multiprocessor_count() / (operation.heads * PoolSlice::kBlocks);
  const Waves waves{wave_rows, wave_count > 1 ? std::min(wave_rows / 2, rows - wave_rows) : 0};
  launch(keeps ? decode_slices<kTokens, true> : decode_slices<kTokens, false>,
         {.grid = PoolSlice::grid(operation.heads, rows), .block = PoolSlice::kThreads, .shared_bytes = shared_bytes},
         stream, operation, token_states, waves);
}

}  // namespace

void decode(const Operation& operation, const TokenStates& token_states, cudaStream_t stream) {
  const Batch& batch = operation.batch;
  if (batch.rows == 0) return;
  const int slices_each = ceil_div(batch.rows * operation.heads * PoolSlice::kBlocks, multiprocessor_count());
  const bool mostly_reads = operation.pool.rings != nullptr || batch.tokens > kStreamTokens * batch.rows;
  if (slices_each > resident_slices(false) && mostly_reads && token_states.tokens == 0) {
    launch(decode_streams,
           {.grid = RowStream::grid(operation.heads, batch.rows),
            .block = RowStream::kThreads,
            .shared_bytes = sizeof(StreamShared)},
           stream, operation);
  } else {
    (batch.tokens <= batch.rows ? launch_slices<1> : launch_slices<4>)(operation, token_states, slices_each, stream);
  }
}

}  // namespace headrace::cuda::delta_rule
