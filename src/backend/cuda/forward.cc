#include "backend/cuda/forward.h"

#include <algorithm>
#include <memory>

#include "backend/cuda/drafter/drafting.h"
#include "backend/cuda/step/lane_kernels.h"

namespace headrace::cuda {
namespace {

Batch batch_of(const Program& program, const StepShape& shape) {
  const StepArrays& step = program.step;
  return {.tokens = {step.live_tokens, shape.tokens()},
          .decoding = {.rows = step.rows,
                       .pages = step.pages,
                       .count = shape.decoding.rows,
                       .max_row_tokens = shape.decoding.row_tokens,
                       .tokens = shape.tokens()},
          .prefill = {.rows = step.rows + shape.decoding.rows,
                      .pages = step.pages,
                      .count = shape.prefill_rows,
                      .host_rows = shape.host_rows,
                      .snapshots = step.snapshots,
                      .host_snapshots = shape.host_snapshots},
          .peer_tokens = program.model.sharing.groups > 1 ? shape.agreed.tokens : 0};
}

// What layers read. With attention residuals it is made anew for each, and so is the stream.
PerToken<float> source_of(const Program& program) {
  return program.model.mixes.empty() ? program.pass.residual : program.mixing.mixed;
}

// Returns the stream as the head reads it.
std::unique_ptr<ResidualStream> run_layers(const Program& program, const Pass& pass) {
  const DeviceModel& model = program.model;
  const Network& target = model.target;
  pass.gather({Gather::lookup(target.embedding, program.step.tokens, program.pass.residual)});

  std::unique_ptr<ResidualStream> residual;
  for (size_t i = 0; i <= target.layers.size(); ++i) {
    if (model.drafter) queue_taps(program, pass, i, false, program.pass.residual);
    if (!model.mixes.empty()) {
      mix_residuals(model.mixes[i], program.mixing, pass.batch().tokens, pass.stream());
      if (model.drafter) queue_taps(program, pass, i, true, program.mixing.mixed);
    }
    if (!model.mixes.empty() || i == 0) residual = pass.open(source_of(program), target.norm_before(i));
    if (i < target.layers.size()) pass.run(target.layers[i], *residual, target.norm_before(i + 1));
  }
  return residual;
}

// Few of a prompt's tokens need logits, or else all do; either way, only a tile of them exists at a time.
struct Tile {
  const SampleTask* tasks;
  TokenCount count;

  Tile(const StepArrays& step, const StepShape& shape, int first_task)
      : tasks(step.tasks + first_task),
        count{step.live_tasks + first_task / step.tile_tasks, std::min(step.tile_tasks, shape.tasks() - first_task)} {}
};

void make_logits(const Program& program, const Tile& tile, cudaStream_t stream) {
  const Network& target = program.model.target;
  const PerToken<const int> sources{&tile.tasks->source, sizeof(SampleTask) / sizeof(int)};
  const Pass pass(program.pass, {tile.count}, stream);
  pass.gather({{source_of(program), sources, program.model.hidden, target.final_norm, program.selected}});
  pass.make_logits(target.head, program.selected, program.logits);
}

}  // namespace

void queue_forward(const Program& program, const StepShape& shape, cudaStream_t stream) {
  const StepArrays& step = program.step;
  resolve_step(step, shape, program.lanes, stream);
  const Pass pass(program.pass, batch_of(program, shape), stream);
  const auto residual = run_layers(program, pass);
  const bool tokens_are_the_tile = shape.prefill_rows == 0 && shape.tasks() <= step.tile_tasks;
  if (tokens_are_the_tile) {
    pass.make_logits(program.model.target.head, *residual, program.logits);
  } else if (shape.tasks() > 0) {
    make_logits(program, Tile(step, shape, 0), stream);
  }
}

void queue_verdict(const Program& program, const StepShape& shape, cudaStream_t stream) {
  const StepArrays& step = program.step;
  for (int first = 0; first < shape.tasks(); first += step.tile_tasks) {
    const Tile tile(step, shape, first);
    if (first > 0) make_logits(program, tile, stream);
    sample({.logits = program.logits,
            .vocabulary = program.model.target.vocabulary,
            .tasks = tile.tasks,
            .count = tile.count,
            .lanes = program.lanes,
            .drawn = step.next_tokens,
            .inputs = step.tokens,
            .stops = step.stops},
           stream);
  }
  commit_step(step, shape, program.lanes, stream);
  if (program.model.drafter) queue_context(program, Pass(program.pass, batch_of(program, shape), stream));
}

}  // namespace headrace::cuda
