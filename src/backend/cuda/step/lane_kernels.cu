#include "backend/cuda/step/lane_kernels.h"
#include "backend/cuda/step/packer.cuh"
#include "core/constraint.h"

namespace headrace::cuda {
namespace {

// A row's last `count` tokens each draw.
__device__ void write_tasks(const StepRow& described, const DeviceRow& row, int count, int mask_size,
                            SampleTask* tasks) {
  for (int i = 0; i < count; ++i) {
    const int offset = row.token_count - count + i;
    tasks[i] = {.source = row.first_token + offset,
                .kind = SampleTask::Kind::kDraw,
                .scores = described.scores,
                .top_count = described.top_count,
                .earlier_drafts = static_cast<uint8_t>(i),
                .lane = row.lane,
                .position = row.position + offset + 1,
                .mask = described.masks == nullptr ? nullptr : described.masks + i * mask_size,
                .result = described.drawn + i};
  }
}

// Decoding rows come first and all their tokens draw, so one packing places both their tokens and all the tasks.
__global__ void resolve_kernel(const __grid_constant__ StepArrays step, int padded_rows, int tiles, Lanes lanes,
                               int mask_size) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const StepHeader header = *step.header;
  Packer packer;
  int prefill_draws = 0;
  for (int first = 0; first < padded_rows; first += blockDim.x) {
    const int index = first + threadIdx.x;
    const StepRow& described = step.row(min(index, padded_rows - 1));
    const bool exists = index < header.rows;
    const bool decodes = exists && described.decodes;
    DeviceRow row = described.row;
    int draws = exists && described.draws;
    Token anchor = 0;
    Drafts drafts;
    if (decodes) {
      const LaneProgress& lane = lanes[row.lane].progress;
      anchor = lane.anchor;
      drafts = choose_drafts(anchor, lane.position, described.guess, lane.proposal, described.drafts);
      draws = row.token_count = lane.stopped ? 0 : 1 + drafts.count;
      row.position = lane.position;
      row.chunk_position = step.chunk_tokens > 0 ? lane.position % step.chunk_tokens : 0;
    }

    const int place = packer.take(draws);
    prefill_draws += __syncthreads_count(!decodes && draws > 0);
    if (decodes) {
      row.first_token = header.prefill_tokens + place;
      for (int i = 0; i < draws; ++i) step.tokens[row.first_token + i] = i == 0 ? anchor : drafts.tokens[i - 1];
    }
    write_tasks(described, row, draws, mask_size, step.tasks + header.scored_tokens + place);
    if (index < padded_rows) step.rows[index] = exists ? row : DeviceRow{};
  }

  const int tasks = header.scored_tokens + packer.total();
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    step.live_tasks[tile] = max(0, min(tasks - tile * step.tile_tasks, step.tile_tasks));
  }
  if (threadIdx.x == 0) {
    *step.live_tokens = header.prefill_tokens + packer.total() - prefill_draws;
    *step.distinct_experts = 0;
  }
}

// A thread for each row.
__global__ void commit_kernel(const __grid_constant__ StepArrays step, Lanes lanes) {
  let_next_kernel_start();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const StepHeader header = *step.header;
  if (index >= header.rows) return wait_for_earlier_kernels();

  const StepRow& described = step.row(index);
  const DeviceRow row = step.rows[index];
  DeviceLane& lane = lanes[row.lane];
  Run* const result = described.run;
  const bool draws = described.draws && row.token_count > 0;
  const bool has_penalties = draws && lane.distribution.penalties.any();
  Run run{.verified = described.decodes && draws ? row.token_count - 1 : 0};
  run.guessed = run.verified > 0 && described.guess.holds(step.tokens[row.first_token], row.position);
  wait_for_earlier_kernels();

  if (index == 0) *header.distinct_experts = *step.distinct_experts;
  for (bool goes_on = draws; goes_on;) {
    const int offset = row.token_count - 1 - run.verified + run.count++;
    const int source = row.first_token + offset;
    const Token token = step.next_tokens[source];
    const bool stops = step.stops[source];
    if (has_penalties) ++lanes.occurrences_of(row.lane)[token];
    goes_on = !stops && run.count <= run.verified && token == step.tokens[source + 1];
    if (!goes_on) lane.progress = {.position = row.position + offset + 1, .anchor = token, .stopped = stops};
  }
  if (result != nullptr) *result = run;
}

}  // namespace

void resolve_step(const StepArrays& step, const StepShape& shape, const Lanes& lanes, cudaStream_t stream) {
  launch(resolve_kernel, Packer::shape_for(shape.rows()), stream, step, shape.rows(),
         ceil_div(shape.tasks(), step.tile_tasks), lanes, mask_words(lanes.vocabulary));
}

void commit_step(const StepArrays& step, const StepShape& shape, const Lanes& lanes, cudaStream_t stream) {
  launch(commit_kernel, {ceil_div(shape.rows(), kWarpSize), kWarpSize}, stream, step, lanes);
}

}  // namespace headrace::cuda
