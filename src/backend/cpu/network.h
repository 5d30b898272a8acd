#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/drafter/features.h"
#include "backend/cpu/drafter/proposer.h"
#include "backend/cpu/executor.h"
#include "backend/cpu/head.h"
#include "backend/cpu/layers/layer.h"
#include "backend/cpu/residual_stream.h"
#include "backend/cpu/turn.h"

namespace headrace::cpu {

// A model from its embedding to its sampler. It runs a step as passes of a bounded number of tokens, which keeps the
// scratch small and the activations in cache.
class Network {
 public:
  // Declares the weights and plans the scratch, but allocates neither.
  Network(const Model& model, const BackendOptions& options, WeightStore& weights, Executor& executor);

  int64_t scratch_bytes() const { return scratch_bytes_; }

  StepResult run(std::span<Turn> turns, const StepSize& agreed, std::byte* arena);

 private:
  // Consecutive tokens of the pass whose logits are wanted: one that is scored, or all after which a row may draw.
  struct Reading {
    Turn* turn;
    int first_token, tokens;
    std::optional<int> scored;
    int first_row = 0;  // In its tile of logits.
  };

  int next_peer_tokens();
  void run_pass(std::byte* arena);
  void embed(const Pass& pass);
  Rows read_stream(const Pass& pass, int site);
  void list_readings();
  void read_logits(const Pass& pass, Rows source, std::span<const Reading> readings);

  const Model& model_;
  Executor& executor_;
  int max_tokens_;
  std::vector<std::unique_ptr<Layer>> layers_;
  Norm final_norm_;
  std::optional<Head> head_;
  std::optional<ResidualStream> stream_;
  std::optional<FeatureReader> features_;  // These two come with a drafter.
  std::unique_ptr<Proposer> proposer_;
  Buffer input_;
  int64_t scratch_bytes_ = 0;

  StepSize left_;  // The most that any group still has to run of the step.
  std::vector<Segment> segments_;
  std::vector<Turn*> turns_;  // Of each segment.
  std::vector<Reading> readings_;
  std::vector<uint8_t> reached_experts_;
  int target_experts_ = 0;  // The drafter's follow.
};

}  // namespace headrace::cpu
