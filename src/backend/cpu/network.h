#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/executor.h"
#include "backend/cpu/layers/layer.h"
#include "backend/cpu/residual_stream.h"
#include "backend/cpu/sampler.h"

namespace headrace::cpu {

// A model from its embedding to its sampler. It runs a step as passes of a bounded number of tokens, which keeps the
// scratch small and the activations in cache.
class Network {
 public:
  // Declares the weights and plans the scratch, but allocates neither.
  Network(const Model& model, const BackendOptions& options, WeightStore& weights, Executor& executor);

  int64_t scratch_bytes() const { return scratch_bytes_; }

  // `samplers` has one for each lane.
  StepResult run(Step step, std::byte* arena, std::span<Sampler> samplers);

 private:
  // A token of the pass whose logits are wanted.
  struct Reading {
    int token;
    const Row* row;
    const Token* scored;  // Null if the row draws here.
    ScoredToken* result;
  };

  void run_pass(std::byte* arena, std::span<Sampler> samplers, StepResult& result);
  void embed(const Pass& pass, std::span<const Sampler> samplers);
  void list_readings(StepResult& result);
  void read_logits(const Pass& pass, Rows source, std::span<const Reading> readings, std::span<Sampler> samplers);

  const Model& model_;
  Executor& executor_;
  int max_tokens_;
  std::vector<std::unique_ptr<Layer>> layers_;
  Norm final_norm_;
  const Matrix* head_ = nullptr;
  std::optional<ResidualStream> stream_;
  Buffer input_, logits_, sampler_rows_;
  int64_t scratch_bytes_ = 0;

  std::vector<Segment> segments_;
  std::vector<Reading> readings_;
  std::vector<uint8_t> reached_experts_;
};

}  // namespace headrace::cpu
