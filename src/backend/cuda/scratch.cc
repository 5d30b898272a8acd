#include "backend/cuda/scratch.h"

#include <algorithm>

#include "backend/cuda/wide/wide.h"
#include "core/overloaded.h"

namespace headrace::cuda {
namespace {

size_t workspace_bytes(const Mixer& mixer, const StepLimits& limits) {
  const size_t mixing = std::visit(
      Overloaded{
          [&](const DeltaRuleArgs& args) { return delta_rule_workspace_bytes(args.heads, limits); },
          [&](const LatentAttentionArgs& args) { return latent_attention_workspace_bytes(args.heads, limits); },
          [&](const GroupedAttentionArgs& args) { return grouped_attention_workspace_bytes(args.shape, limits); }},
      mixer.args);
  const auto product = [&](const Matrix& matrix) { return wide::workspace_bytes(matrix, limits.tokens); };
  size_t bytes = std::max(mixing, product(mixer.output));
  for (const Projection& input : mixer.inputs) bytes = std::max(bytes, product(input.matrix));
  if (const auto& pair = mixer.low_rank_input) bytes = std::max({bytes, product(pair->down), product(pair->up.matrix)});
  return bytes;
}

// For an Mlp or ExpertWeights.
size_t workspace_bytes(const auto& weights, const StepLimits& limits) {
  return std::max(NarrowStream::workspace_bytes(weights), wide::workspace_bytes(weights, limits.tokens));
}

}  // namespace

Scratch carve_scratch(Carver& carver, const DeviceModel& model, const StepGeometry& geometry) {
  const StepLimits& limits = geometry.limits;
  int projected = 0;
  int mixed = 0;
  int rank = 0;
  size_t workspace = wide::workspace_bytes(model.head, geometry.tile_tasks);
  for (const Layer& layer : model.layers) {
    workspace =
        std::max(workspace, std::visit([&](const auto& body) { return workspace_bytes(body, limits); }, layer.body));
    if (const auto* mixer = std::get_if<Mixer>(&layer.body)) {
      const auto& pair = mixer->low_rank_input;
      projected = std::max(projected, (pair ? pair->up : mixer->inputs.back()).end_channel());
      rank = std::max(rank, pair ? pair->down.rows : 0);
      mixed = std::max(mixed, mixer->output.cols);
    }
  }
  const auto take_state = [&](NarrowStream::Shape shape) {
    return carver.take<std::byte>(static_cast<int64_t>(NarrowStream::state_bytes(shape)));
  };
  const StepArrays step = geometry.carve(carver);
  const PerToken<float> residual = carver.take_rows<float>(limits.tokens, model.hidden);
  const int saved = static_cast<int>(std::ranges::count_if(model.mixes, &MixSite::saves));
  return {.step = step,
          .residual = residual,
          .mixing = {.hidden = model.hidden,
                     .residual = residual,
                     .saved = carver.take_rows<float>(limits.tokens, saved * model.hidden),
                     .mixed = carver.take_rows<float>(limits.tokens, model.mixes.empty() ? 0 : model.hidden)},
          .low_rank = carver.take_rows<float>(limits.tokens, rank),
          .projected = carver.take_rows<bf16>(limits.tokens, projected),
          .mixed = carver.take_rows<bf16>(limits.tokens, mixed),
          .selected = carver.take_rows<float>(geometry.tile_tasks, model.hidden),
          .logits = carver.take_rows<float>(geometry.tile_tasks, model.head.rows),
          .narrow_state = take_state({model.hidden, static_cast<int>(model.layers.size())}),
          .low_rank_state = take_state({rank, 0}),
          .workspace = carver.take<std::byte>(static_cast<int64_t>(workspace))};
}

}  // namespace headrace::cuda
