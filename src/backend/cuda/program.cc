#include "backend/cuda/program.h"

#include <algorithm>

#include "backend/cuda/wide/wide.h"
#include "core/overloaded.h"

namespace headrace::cuda {
namespace {

// The most that any pass needs of the PassMemory.
struct Needs {
  int tokens = 0;
  int blocks = 0;
  int projected = 0;
  int mixed = 0;
  int rank = 0;
  int logits = 0;
  size_t workspace = 0;
  ShardMemory::Shape shard;

  void add(const Network& network, const StepLimits& limits) {
    tokens = std::max(tokens, limits.tokens);
    blocks = std::max(blocks, static_cast<int>(network.layers.size()));
    logits = std::max(logits, shard.sharing.members * network.head.rows);
    add(network.head, limits);
    for (const Layer& layer : network.layers) std::visit([&](const auto& body) { add(body, limits); }, layer.body);
  }

  void add(const DeviceDrafter& drafter) {
    const auto add_if_any = [&](const std::optional<Matrix>& matrix) {
      if (matrix) add(*matrix, drafter.limits);
    };
    add(drafter.network, drafter.limits);
    add_if_any(drafter.features.fuse);
    if (const auto* chain = std::get_if<DeviceChain>(&drafter.body)) return add_if_any(chain->join);
    if (const auto& markov = std::get<DeviceBlock>(drafter.body).markov) {
      add(markov->project, drafter.limits);
      add_if_any(markov->gate);
    }
  }

  void add(const Mixer& mixer, const StepLimits& limits) {
    add_workspace(std::visit(
        Overloaded{
            [&](const DeltaRuleArgs& args) { return delta_rule_workspace_bytes(args.heads, limits); },
            [&](const LatentAttentionArgs& args) { return latent_attention_workspace_bytes(args.heads, limits); },
            [&](const GroupedAttentionArgs& args) { return grouped_attention_workspace_bytes(args.shape, limits); }},
        mixer.args));
    for (const Projection& input : mixer.inputs) add(input, limits);
    if (const auto& pair = mixer.low_rank_input) {
      rank = std::max(rank, pair->down.rows);
      add(pair->down, limits);
      add(pair->up, limits);
    }
    mixed = std::max(mixed, mixer.output.cols);
    add(mixer.output, limits);
  }

  void add(const Projection& projection, const StepLimits& limits) {
    projected = std::max(projected, projection.end_channel());
    add(projection.matrix, limits);
  }

  void add(const Matrix& matrix, const StepLimits& limits) {
    add_workspace(wide::workspace_bytes(matrix, limits.tokens));
  }

  void add(const Mlp& mlp, const StepLimits& limits) { add_products(mlp, limits); }

  void add(const ExpertWeights& experts, const StepLimits& limits) {
    add_products(experts, limits);
    shard.add(experts);
  }

  void add_products(const auto& weights, const StepLimits& limits) {
    add_workspace(NarrowStream::workspace_bytes(weights));
    add_workspace(wide::workspace_bytes(weights, limits.tokens));
  }

  void add_workspace(size_t bytes) { workspace = std::max(workspace, bytes); }
};

PassMemory carve_pass(Carver& carver, int hidden, const Needs& needs) {
  const auto take_bytes = [&](size_t bytes) { return carver.take<std::byte>(static_cast<int64_t>(bytes)); };
  const NarrowStream::Shape shape{hidden, needs.blocks};
  return {.shape = shape,
          .residual = carver.take_rows<float>(needs.tokens, round_up(hidden, kScaleBlock)),
          .low_rank = carver.take_rows<float>(needs.tokens, needs.rank),
          .projected = carver.take_rows<bf16>(needs.tokens, needs.projected),
          .mixed = carver.take_rows<bf16>(needs.tokens, needs.mixed),
          .narrow_state = take_bytes(NarrowStream::state_bytes(shape)),
          .low_rank_state = take_bytes(NarrowStream::state_bytes({needs.rank, 0})),
          .workspace = take_bytes(needs.workspace),
          .shard = ShardMemory::carve(carver, needs.shard)};
}

DrafterMemory carve_drafting(Carver& carver, const DeviceDrafter& drafter, int hidden, const StepLimits& limits) {
  const DeviceFeatures& features = drafter.features;
  DrafterMemory memory{.tapped =
                           carver.take_rows<bf16>(limits.tokens, static_cast<int>(features.taps.size()) * hidden)};
  memory.features = features.fuse ? carver.take_rows<bf16>(limits.tokens, features.fuse->rows) : memory.tapped;

  const auto* block = std::get_if<DeviceBlock>(&drafter.body);
  memory.seats = Seats::carve(carver, limits.rows, drafter.max_drafts, block ? block->shape : BlockShape{});
  if (block == nullptr) {
    memory.joint = carver.take_rows<bf16>(limits.tokens, 2 * hidden);
    return memory;
  }
  const auto& markov = block->markov;
  memory.slots = carver.take_rows<bf16>(limits.rows * drafter.max_drafts, hidden + (markov ? markov->embed.cols : 0));
  if (markov) {
    const int width = std::max(markov->project.rows, markov->gate ? markov->gate->rows : 0);
    memory.gated = carver.take_rows<bf16>(limits.rows, markov->embed.cols);
    memory.markov_results = carver.take_rows<float>(limits.rows, width);
  }
  return memory;
}

}  // namespace

Scratch carve_scratch(Carver& carver, const DeviceModel& model, const StepGeometry& geometry) {
  const StepLimits& limits = geometry.limits;
  Needs needs{.shard = {.sharing = model.sharing, .group_tokens = limits.tokens, .hidden = model.hidden}};
  needs.add(model.target, limits);
  if (model.drafter) needs.add(*model.drafter);
  needs.shard.tokens = needs.tokens;
  needs.shard.logits = int64_t{geometry.tile_tasks()} * needs.logits;

  Scratch scratch{.step = geometry.carve(carver), .pass = carve_pass(carver, model.hidden, needs)};
  scratch.pass.distinct_experts = scratch.step.distinct_experts;
  const int saved = static_cast<int>(std::ranges::count_if(model.mixes, &MixSite::saves));
  scratch.mixing = {.hidden = model.hidden,
                    .residual = scratch.pass.residual,
                    .saved = carver.take_rows<float>(limits.tokens, saved * model.hidden),
                    .mixed = carver.take_rows<float>(limits.tokens, model.mixes.empty() ? 0 : model.hidden)};
  scratch.selected = carver.take_rows<bf16>(geometry.tile_tasks(), model.hidden);
  scratch.logits = carver.take_rows<float>(geometry.tile_tasks(), needs.logits);
  if (model.drafter) scratch.drafting = carve_drafting(carver, *model.drafter, model.hidden, limits);
  return scratch;
}

}  // namespace headrace::cuda
