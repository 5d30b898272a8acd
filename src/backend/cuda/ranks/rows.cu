#include "backend/cuda/ranks/rows.h"
#include "backend/cuda/wide/channels.cuh"

namespace headrace::cuda {
namespace {

using wide::ChannelRun;

constexpr int kListThreads = 256;

struct Clear {
  PerToken<float> rows;

  __device__ void operator()(int token, int channel) const { ChannelRun{}.store(rows[token] + channel); }
};

struct Drain {
  PerToken<float> from, to;

  __device__ void operator()(int token, int channel) const {
    ChannelRun sum = ChannelRun::load(to[token] + channel);
    sum.add(1, ChannelRun::load(from[token] + channel));
    sum.store(to[token] + channel);
    ChannelRun{}.store(from[token] + channel);
  }
};

struct Gate {
  PerToken<float> rows;
  PerToken<const float> logits;

  __device__ void operator()(int token, int channel) const {
    ChannelRun gated;
    gated.add(sigmoid(*logits[token]), ChannelRun::load(rows[token] + channel));
    gated.store(rows[token] + channel);
  }
};

struct Scatter {
  PerToken<const float> from;
  const int* places;
  PerToken<float> to;

  __device__ void operator()(int token, int channel) const {
    ChannelRun::load(from[token] + channel).store(to[places[token]] + channel);
  }
};

struct Join {
  PerToken<const float> parts;
  int width;
  PerToken<float> to;

  __device__ void operator()(int token, int channel) const {
    ChannelRun::load(parts[blockIdx.y * gridDim.x + token] + channel).store(to[token] + blockIdx.y * width + channel);
  }
};

// Grid: (tokens, parts).
template <typename Operation>
__global__ void rows_kernel(Operation operation, int width, TokenCount tokens) {
  const int token = blockIdx.x;
  if (wide::begin_token(tokens, token)) wide::for_each_run(width, [&](int channel) { operation(token, channel); });
}

template <typename Operation>
void apply(const Operation& operation, const RowWork& work, int parts = 1) {
  LaunchShape shape = wide::block_per_token(work.tokens, work.width);
  shape.grid.y = parts;
  launch(rows_kernel<Operation>, shape, work.stream, operation, work.width, work.tokens);
}

__global__ void count_kernel(TokenCount tokens, int* count) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  *count = *tokens.live;
}

// Grid: (a group's places, groups).
__global__ void list_kernel(PeerPlaces peers, int* list, int tile_tokens, int* tile_counts) {
  const int token = blockIdx.x * kListThreads + threadIdx.x;
  const int group = blockIdx.y;
  const auto live_in = [&](int any) { return *peers.live_counts[any * peers.group_tokens]; };
  let_next_kernel_start();
  wait_for_earlier_kernels();

  int earlier = 0;
  int total = 0;
  for (int other = 0; other < peers.groups; ++other) {
    if (other == group) earlier = total;
    total += live_in(other);
  }
  if (token < live_in(group)) list[earlier + token] = group * peers.group_tokens + token;
  if (token == 0) tile_counts[group] = max(0, min(total - group * tile_tokens, tile_tokens));
}

}  // namespace

void clear_rows(PerToken<float> rows, const RowWork& work) { apply(Clear{rows}, work); }

void drain_rows(PerToken<float> from, PerToken<float> to, const RowWork& work) { apply(Drain{from, to}, work); }

void gate_rows(PerToken<float> rows, PerToken<const float> logits, const RowWork& work) {
  apply(Gate{rows, logits}, work);
}

void scatter_rows(PerToken<const float> from, const int* places, PerToken<float> to, const RowWork& work) {
  apply(Scatter{from, places, to}, work);
}

void join_rows(PerToken<const float> parts, int count, PerToken<float> to, const RowWork& work) {
  apply(Join{parts, work.width, to}, work, count);
}

void write_live_count(TokenCount tokens, int* count, cudaStream_t stream) {
  launch(count_kernel, {dim3(1), dim3(1)}, stream, tokens, count);
}

void list_live_places(const PeerPlaces& peers, int* list, int tile_tokens, int* tile_counts, cudaStream_t stream) {
  const dim3 grid(ceil_div(peers.group_tokens, kListThreads), peers.groups);
  launch(list_kernel, {grid, dim3(kListThreads)}, stream, peers, list, tile_tokens, tile_counts);
}

}  // namespace headrace::cuda
