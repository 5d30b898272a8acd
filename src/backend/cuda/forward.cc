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
        tokens_{&step_.header->tokens, shape.tokens},
        stream_(stream) {}

  void queue() const {
    embed(model_.embedding, step_, shape_, program_.lanes.last_tokens, scratch_.residual, stream_);
    const size_t layers = model_.layers.size();
    std::unique_ptr<ResidualStream> residual;
    for (size_t i = 0; i <= layers; ++i) {
      if (!model_.mixes.empty()) mix_residuals(model_.mixes[i], scratch_.mixing, tokens_, stream_);
      if (!model_.mixes.empty() || i == 0) residual = open(source(), scratch_.residual, tokens_, norm_before(i));
      if (i < layers) run_layer(model_.layers[i], *residual, norm_before(i + 1));
    }

    if (shape_.prefill_rows == 0) {
      run_tasks(*residual, step_.decode_tasks, tokens_, 0);
    } else {
      run_tasks_in_tiles();
    }
  }

 private:
  // What blocks read. With attention residuals it is made anew for each, and so is the stream.
  PerToken<float> source() const { return model_.mixes.empty() ? scratch_.residual : scratch_.mixing.mixed; }

  Norm norm_before(size_t layer) const {
    return layer < model_.layers.size() ? model_.layers[layer].norm : model_.final_norm;
  }

  std::unique_ptr<ResidualStream> open(PerToken<float> source, PerToken<float> residual, TokenCount tokens,
                                       Norm first) const {
    return open(source, residual, tokens, first, {model_.hidden, static_cast<int>(model_.layers.size())},
                scratch_.narrow_state);
  }

  std::unique_ptr<ResidualStream> open(PerToken<float> source, PerToken<float> residual, TokenCount tokens, Norm first,
                                       NarrowStream::Shape shape, void* state) const {
    if (tokens.padded <= narrow::kMaxTokens) {
      return std::make_unique<NarrowStream>(source, residual, shape, first,
                                            NarrowStream::Context{tokens, state, scratch_.workspace, stream_});
    }
    wide::Stream values{residual, shape.hidden, first};
    if (source.data != residual.data) values.source = source;
    return std::make_unique<WideStream>(values, wide::Context{tokens, scratch_.workspace, stream_});
  }

  void run_layer(const Layer& layer, ResidualStream& residual, Norm next) const {
    std::visit(Overloaded{[&](const Mixer& mixer) { run_mixer(mixer, residual, next); },
                          [&](const Mlp& mlp) { residual.add_mlp(mlp, next); },
                          [&](const ExpertWeights& experts) {
                            residual.add_experts(experts, &step_.header->distinct_experts, next);
                          }},
               layer.body);
  }

  void run_mixer(const Mixer& mixer, ResidualStream& residual, Norm next) const {
    const auto project = [&](ResidualStream& from, const Projection& projection) {
      from.project(projection.matrix, scratch_.projected.from(projection.first_channel));
    };
    for (const Projection& input : mixer.inputs) project(residual, input);
    if (const auto& pair = mixer.low_rank_input) {
      // What lies between the two matrices is read through a norm, as a residual stream is.
      const PerToken<float> middle = scratch_.low_rank;
      residual.project(pair->down, middle);
      project(*open(middle, middle, tokens_, pair->norm, {pair->up.matrix.cols, 0}, scratch_.low_rank_state), pair->up);
    }
    std::visit([&](const auto& args) { mix(args); }, mixer.args);
    residual.add_projection(mixer.output, scratch_.mixed, next);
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
      select_sources(step_.tasks + first, count.padded, model_.hidden, source(), scratch_.selected, stream_);
      run_tasks(*open(scratch_.selected, scratch_.selected, count, model_.final_norm), step_.tasks + first, count,
                first);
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
  TokenCount tokens_;
  cudaStream_t stream_;
};

}  // namespace

void queue_step(const Program& program, const StepShape& shape, cudaStream_t stream) {
  if (shape.tokens > 0) Pass(program, shape, stream).queue();
  publish_counters(program.scratch.step.header, stream);
}

}  // namespace headrace::cuda
