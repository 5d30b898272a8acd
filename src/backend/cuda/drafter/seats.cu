#include "backend/cuda/drafter/seats.h"
#include "backend/cuda/step/packer.cuh"
#include "backend/cuda/wide/channels.cuh"

namespace headrace::cuda {
namespace {

struct Seating {
  Seats seats;
  ProposalShape shape;
  BlockShape block;

  __device__ void fill(int seat, const StepRow& described, DeviceRow row, const LaneProgress& lane) const {
    const bool is_block = block.size > 0;
    const int last_token = row.first_token + lane.position - 1 - row.position;
    row.token_count = is_block ? block.size : 1;
    row.first_token = seat * row.token_count;
    seats.tokens[seat] = lane.anchor;
    for (int i = 0; i < block.size; ++i)
      seats.block_tokens[row.first_token + i] = i == 0 ? lane.anchor : block.mask_token;

    for (int draft = 0; draft < shape.drafts; ++draft) {
      const int place = draft * shape.seats + seat;
      // A chain's first pass runs the last committed token again, this time through all of the layer.
      row.position = is_block ? lane.position : lane.position - 1 + draft;
      seats.rows[place] = row;
      seats.sources[place] = is_block ? row.first_token + block.first_drafting_slot + draft : last_token;
      seats.tasks[place] = {.source = place,
                            .kind = SampleTask::Kind::kDraft,
                            .scores = described.traced != nullptr,
                            .top_count = kMaxTopLogprobs,
                            .lane = row.lane,
                            .position = lane.position + 1 + draft,
                            .result = described.traced != nullptr ? &described.traced[draft].draw : nullptr};
    }
  }

  __device__ void leave_empty(int seat) const {
    for (int place = seat; place < shape.drafts * shape.seats; place += shape.seats) {
      seats.rows[place] = {};
      seats.sources[place] = 0;
      seats.tasks[place] = {};
    }
  }
};

__global__ void seat_kernel(const __grid_constant__ Seating seating, const __grid_constant__ StepArrays step,
                            Lanes lanes) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int rows = step.header->rows;
  Packer packer;
  for (int first = 0; first < rows; first += blockDim.x) {
    const int index = min(first + threadIdx.x, rows - 1);
    const StepRow& described = step.row(index);
    const LaneProgress& lane = lanes[described.row.lane].progress;
    const bool proposes = first + threadIdx.x < rows && described.proposes > 0 && !lane.stopped;
    const int seat = packer.take(proposes);
    if (!proposes) continue;
    seating.seats.step_rows[seat] = index;
    seating.fill(seat, described, step.rows[index], lane);
  }

  const int live = packer.total();
  for (int seat = live + threadIdx.x; seat < seating.shape.seats; seat += blockDim.x) seating.leave_empty(seat);
  Seats::Counts& counts = *seating.seats.counts;
  if (threadIdx.x == 0) counts.block_tokens = live * seating.block.size;
  if (threadIdx.x < kMaxDrafts) counts.places[threadIdx.x] = threadIdx.x * seating.shape.seats + live;
}

// By a whole warp.
__device__ float confidence_of(const ConfidenceHead& head, const bf16* slot) {
  using wide::ChannelRun;
  float sum = 0;
#pragma unroll 4
  for (int channel = lane_index() * wide::kRunLength; channel < head.width; channel += wide::kChannelsPerWarp) {
    const ChannelRun values = ChannelRun::load(slot + channel);
    const ChannelRun weights = ChannelRun::load(head.weight + channel);
#pragma unroll
    for (int i = 0; i < wide::kRunLength; ++i) sum += values.values[i] * weights.values[i];
  }
  return sigmoid(warp_sum(sum) + *head.bias);
}

// A block for each seat, and a warp for each draft.
__global__ void proposal_kernel(Seats seats, ProposalShape shape, ConfidenceHead head, PerToken<const bf16> slots,
                                const __grid_constant__ StepArrays step, Lanes lanes) {
  __shared__ float confidences[kMaxDrafts];
  __shared__ Token tokens[kMaxDrafts];
  const int seat = blockIdx.x;
  if (seat >= seats.counts->places[0]) return wait_for_earlier_kernels();
  const StepRow described = step.row(seats.step_rows[seat]);
  wait_for_earlier_kernels();

  const int draft = threadIdx.x / kWarpSize;
  const int place = draft * shape.seats + seat;
  const float confidence = head.weight == nullptr ? 1 : confidence_of(head, slots[place]);
  if (lane_index() == 0) {
    confidences[draft] = confidence;
    tokens[draft] = seats.tokens[shape.seats + place];
    if (described.traced != nullptr) described.traced[draft].confidence = confidence;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  Drafts proposal;
  for (float product = 1; proposal.count < described.proposes; ++proposal.count) {
    product *= confidences[proposal.count];
    if (head.weight != nullptr && product < described.min_confidence) break;
    proposal.tokens[proposal.count] = tokens[proposal.count];
  }
  lanes[described.row.lane].progress.proposal = proposal;
  described.run->proposal = proposal;
}

}  // namespace

Seats Seats::carve(Carver& carver, int seats, int drafts, const BlockShape& block) {
  return {.counts = carver.take<Counts>(1),
          .step_rows = carver.take<int>(seats),
          .rows = carver.take<DeviceRow>(seats * drafts),
          .tasks = carver.take<SampleTask>(seats * drafts),
          .tokens = carver.take<Token>(seats * (1 + drafts)),
          .sources = carver.take<int>(seats * drafts),
          .block_tokens = carver.take<Token>(seats * block.size)};
}

void take_seats(const Seats& seats, ProposalShape shape, const BlockShape& block, const StepArrays& step,
                const Lanes& lanes, cudaStream_t stream) {
  launch(seat_kernel, Packer::shape_for(shape.seats), stream, {seats, shape, block}, step, lanes);
}

void leave_proposals(const Seats& seats, ProposalShape shape, const ConfidenceHead& head, PerToken<const bf16> slots,
                     const StepArrays& step, const Lanes& lanes, cudaStream_t stream) {
  launch(proposal_kernel, {shape.seats, shape.drafts * kWarpSize}, stream, seats, shape, head, slots, step, lanes);
}

}  // namespace headrace::cuda
