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
  return std::max(
      {wide::workspace_bytes(mixer.input, limits.tokens), mixing, wide::workspace_bytes(mixer.output, limits.tokens)});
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
  size_t workspace = wide::workspace_bytes(model.head, geometry.tile_tasks);
  for (const Layer& layer : model.layers) {
    workspace =
        std::max(workspace, std::visit([&](const auto& body) { return workspace_bytes(body, limits); }, layer.body));
    if (const auto* mixer = std::get_if<Mixer>(&layer.body)) {
      projected = std::max(projected, mixer->input.rows);
      mixed = std::max(mixed, mixer->output.cols);
    }
  }
  return {.step = geometry.carve(carver),
          .residual = carver.take_rows<float>(limits.tokens, model.hidden),
          .projected = carver.take_rows<bf16>(limits.tokens, projected),
          .mixed = carver.take_rows<bf16>(limits.tokens, mixed),
          .selected = carver.take_rows<float>(geometry.tile_tasks, model.hidden),
          .logits = carver.take_rows<float>(geometry.tile_tasks, model.head.rows),
          .narrow_state = carver.take<std::byte>(static_cast<int64_t>(NarrowStream::state_bytes(narrow_shape(model)))),
          .workspace = carver.take<std::byte>(static_cast<int64_t>(workspace))};
}

}  // namespace headrace::cuda
