#include "backend/cuda/forward.h"

#include <algorithm>
#include <memory>

#include "backend/cuda/narrow/narrow_stream.h"
#include "backend/cuda/step_kernels.h"
#include "backend/cuda/wide_stream.h"
#include "core/overloaded.h"

namespace headrace::cuda {
namespace {

class Pass {
 public:
  Pass(const Program& program, const StepShape& shape, cudaStream_t stream)
      : program_(program),
        model_(program.model),
        scratch_(program.scratch),
        step_(scratch_.step),
        shape_(shape),
        stream_(stream) {}

  void queue() const {
    const TokenCount tokens{&step_.header->tokens, shape_.tokens};
    embed(model_.embedding, step_, shape_, program_.lanes.last_tokens, scratch_.residual, stream_);
    const auto residual = open(scratch_.residual, tokens, norm_before(0));
    for (size_t i = 0; i < model_.layers.size(); ++i) run_layer(model_.layers[i], *residual, norm_before(i + 1));

    if (shape_.prefill_rows == 0) {
      run_tasks(*residual, step_.decode_tasks, tokens, 0);
    } else {
      run_tasks_in_tiles();
    }
  }

 private:
  Norm norm_before(size_t layer) const {
    return layer < model_.layers.size() ? model_.layers[layer].norm : model_.final_norm;
  }

  std::unique_ptr<ResidualStream> open(PerToken<float> values, TokenCount tokens, Norm first) const {
    if (tokens.padded <= narrow::kMaxTokens) {
      return std::make_unique<NarrowStream>(
          values, narrow_shape(model_), first,
          NarrowStream::Context{tokens, scratch_.narrow_state, scratch_.workspace, stream_});
    }
    return std::make_unique<WideStream>(wide::Stream{values, model_.hidden, first},
                                        wide::Context{tokens, scratch_.workspace, stream_});
  }

  void run_layer(const Layer& layer, ResidualStream& residual, Norm next) const {
    std::visit(Overloaded{[&](const Mixer& mixer) {
                            residual.project(mixer.input, scratch_.projected);
                            std::visit([&](const auto& args) { mix(args); }, mixer.args);
                            residual.add_projection(mixer.output, scratch_.mixed, next);
                          },
                          [&](const Mlp& mlp) { residual.add_mlp(mlp, next); },
                          [&](const ExpertWeights& experts) {
                            residual.add_experts(experts, &step_.header->distinct_experts, next);
                          }},
               layer.body);
  }

  void mix(const DeltaRuleArgs& args) const { run_phases(args, delta_rule_decode, delta_rule_prefill); }
  void mix(const LatentAttentionArgs& args) const {
    run_phases(args, latent_attention_decode, latent_attention_prefill);
  }
  void mix(const GroupedAttentionArgs& args) const {
    run_phases(args, grouped_attention_decode, grouped_attention_prefill);
  }

  void run_phases(const auto& args, const auto& decode, const auto& prefill) const {
    const int decoding = shape_.decode_rows;
    if (decoding > 0) decode(args, Rows{step_.rows, step_.pages, decoding}, stream_);
    if (shape_.prefill_rows > 0) {
      prefill(args, Rows{step_.rows + decoding, step_.pages, shape_.prefill_rows, shape_.host_rows + decoding},
              stream_);
    }
  }

  // Few of a prompt's tokens need logits, or else all do; either way, only a tile of them exists at a time.
  void run_tasks_in_tiles() const {
    for (int tile = 0, first = 0; first < shape_.tasks; ++tile, first += program_.tile_tasks) {
      const TokenCount count{step_.tile_sizes + tile, std::min(program_.tile_tasks, shape_.tasks - first)};
      select_sources(step_.tasks + first, count.padded, model_.hidden, scratch_.residual, scratch_.selected, stream_);
      run_tasks(*open(scratch_.selected, count, model_.final_norm), step_.tasks + first, count, first);
    }
  }

  // `residual` has one token for each task.
  void run_tasks(ResidualStream& residual, const SampleTask* tasks, TokenCount count, int first_result) const {
    residual.project(model_.head, scratch_.logits);
    sample({scratch_.logits, tasks, count, program_.lanes, &step_.header->results, first_result}, stream_);
  }

  const Program& program_;
  const DeviceModel& model_;
  const Scratch& scratch_;
  const StepArrays& step_;
  StepShape shape_;
  cudaStream_t stream_;
};

}  // namespace

void queue_step(const Program& program, const StepShape& shape, cudaStream_t stream) {
  if (shape.tokens > 0) Pass(program, shape, stream).queue();
  publish_counters(program.scratch.step.header, stream);
}

}  // namespace headrace::cuda
