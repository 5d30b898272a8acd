// Runs layers over one batch of tokens, for the target and its drafter alike. Every method only queues kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "backend/cuda/gather.h"
#include "backend/cuda/layers.h"
#include "backend/cuda/narrow/narrow_stream.h"
#include "backend/cuda/ranks/shard_memory.h"
#include "backend/cuda/residual_stream.h"

namespace headrace::cuda {

class Exchange;

// One pass after another has all of it.
struct PassMemory {
  NarrowStream::Shape shape;
  PerToken<float> residual;  // Each row has room for a product's padding.
  PerToken<float> low_rank;  // Between the two matrices of a LowRankProjection.
  PerToken<bf16> projected;  // A mixer's input.
  PerToken<bf16> mixed;      // A mixer's output.
  void* narrow_state = nullptr;
  void* low_rank_state = nullptr;
  void* workspace = nullptr;  // Each call has all of it in turn.
  int* distinct_experts = nullptr;
  ShardMemory shard;
  Exchange* exchange = nullptr;
};

// Only mixers need the rows.
struct Batch {
  TokenCount tokens;
  Rows decoding;
  Rows prefill;
  int peer_tokens = 0;  // If its routed experts serve other groups too: the most that any of them has, with dead ones.
};

class Pass {
 public:
  Pass(const PassMemory& memory, const Batch& batch, cudaStream_t stream)
      : memory_(memory), batch_(batch), stream_(stream) {}

  const PassMemory& memory() const { return memory_; }
  const Batch& batch() const { return batch_; }
  cudaStream_t stream() const { return stream_; }

  void gather(std::initializer_list<Gather> gathers) const { cuda::gather(gathers, batch_.tokens, stream_); }

  // out = matrix(in), for all of the matrix's rows, padding included.
  template <typename T>
  void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<T> out) const;

  // The same for a head, of which each member of a group has a part.
  void make_logits(const Matrix& head, PerToken<const bf16> in, PerToken<float> logits) const;
  void make_logits(const Matrix& head, ResidualStream& residual, PerToken<float> logits) const;

  // The stream in PassMemory::residual. The first layer reads `source` in its place, through the norm `first`.
  std::unique_ptr<ResidualStream> open(PerToken<float> source, Norm first) const;

  // Any other stream. A narrow one keeps its `state` until its last use.
  std::unique_ptr<LocalStream> open_local(PerToken<float> source, PerToken<float> residual, Norm first,
                                          NarrowStream::Shape shape, void* state) const;

  void run(const Layer& layer, ResidualStream& residual, Norm next) const;

  // The mixer reads `input` instead of the stream.
  void run(const Mixer& mixer, PerToken<const bf16> input, ResidualStream& residual, Norm next) const;

  // An attention block caches the keys and values of `input`, and does nothing else.
  void cache(const Mixer& mixer, PerToken<const bf16> input) const;

 private:
  bool is_narrow() const { return batch_.tokens.padded <= narrow::kMaxTokens; }

  void run_head(const Matrix& head, const auto& project, PerToken<float> logits) const;
  void run_mixer(const Mixer& mixer, const auto& project, ResidualStream& residual, Norm next) const;
  void run_phases(const auto& args, const auto& decode, const auto& prefill) const;

  const PassMemory& memory_;
  Batch batch_;
  cudaStream_t stream_;
};

}  // namespace headrace::cuda
