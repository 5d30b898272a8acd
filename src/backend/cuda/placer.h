#pragma once

#include <map>
#include <string>
#include <vector>

#include "backend/cuda/layers.h"
#include "backend/cuda/ranks/sharing.h"
#include "backend/cuda/residual_mix.h"
#include "backend/cuda/weights/weight_store.h"
#include "blocks/blocks.h"
#include "blocks/cache_layout.h"

namespace headrace::cuda {

// Gives blocks their weights and their caches, which they take in the order of the layout. Throws a SetupError for a
// block that the kernels cannot run.
class Placer {
 public:
  Placer(const CacheLayout& layout, const MixerMemory& memory, const Sharing& sharing, WeightStore& store)
      : layout_(layout), memory_(memory), sharing_(sharing), store_(store) {}

  WeightStore& store() { return store_; }

  // For the blocks from here on.
  void set_limits(const StepLimits& limits) { memory_.limits = limits; }

  template <typename Block, typename... Options>
  Layer layer(const Block& block, Options... options) {
    return {place(block.norm), place(block, options...)};
  }

  Norm place(const RmsNorm& norm);
  MixSite place(const ResidualMix& mix);

  // For embeddings and heads, which may be one another.
  Matrix place_once(const Weight& weight);

 private:
  Mixer place(const DeltaRule& block);
  Mixer place(const LatentAttention& block, AttentionMask mask = {});
  Mixer place(const GroupedAttention& block, AttentionMask mask = {});
  Mlp place(const FeedForward& block);
  ExpertWeights place(const Experts& block);

  // Stacks each run of parts that have one format.
  std::vector<Projection> project(const WeightStore::Parts& parts);
  Mlp stack(const std::vector<const GatedMlp*>& mlps);
  KvCache next_cache();
  KvCache next_chunk_cache();

  const CacheLayout& layout_;
  MixerMemory memory_;
  Sharing sharing_;
  WeightStore& store_;
  std::map<std::string, Matrix> placed_;
  int saved_ = 0;
  int states_ = 0;
  int caches_ = 0;
};

}  // namespace headrace::cuda
