#include "backend/cuda/step_buffer.h"

#include <algorithm>
#include <utility>

#include "backend/arena.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

constexpr int kMinTileTasks = 256;

// Copies [first, last) of a host array's buffer to the same place in the device's.
void upload_range(void* device, const void* first, const void* last, cudaStream_t stream) {
  const size_t bytes = static_cast<const std::byte*>(last) - static_cast<const std::byte*>(first);
  check(cudaMemcpyAsync(device, first, bytes, cudaMemcpyHostToDevice, stream));
}

}  // namespace

StepGeometry::StepGeometry(const StepLimits& step_limits, CacheLayout cache_layout, int vocabulary_size)
    : limits(step_limits),
      layout(std::move(cache_layout)),
      max_pages(limits.rows * static_cast<int>(layout.pages_for(limits.context) + layout.state_pages)),
      tile_tasks(std::max(limits.rows, kMinTileTasks)),
      vocabulary(vocabulary_size) {}

StepArrays StepGeometry::carve(Carver& carver) const {
  return {.header = carver.take<StepHeader>(1),
          .rows = carver.take<DeviceRow>(limits.rows),
          .decode_tasks = carver.take<SampleTask>(limits.rows),
          .pages = carver.take<Page>(max_pages),
          .tokens = carver.take<Token>(limits.tokens),
          .tasks = carver.take<SampleTask>(max_tasks()),
          .tile_sizes = carver.take<int>(ceil_div(max_tasks(), tile_tasks))};
}

StepBuffer::StepBuffer(const StepGeometry& geometry) : geometry_(geometry) {
  const auto carve = [&](void* base) {
    Carver carver(base);
    host_ = geometry_.carve(carver);
    results_ = carver.take<ScoredToken>(geometry_.max_tasks());
    distinct_experts_ = carver.take<int>(1);
    return carver.bytes();
  };
  memory_ = allocate_pinned(carve(nullptr));
  carve(memory_.get());
  *distinct_experts_ = 0;
}

StepShape StepBuffer::upload(Step step, const StepArrays& device, cudaStream_t stream) {
  StepShape shape{.host_rows = host_.rows};
  describe_rows(step, shape);
  describe_tasks(step, shape.prefill_rows > 0 ? host_.tasks : host_.decode_tasks);
  shape.tasks = draw_count_ + score_count_;
  std::fill_n(results_, shape.tasks, ScoredToken{});
  *host_.header = {.tokens = shape.tokens, .results = results_, .distinct_experts_result = distinct_experts_};
  upload_range(device.header, host_.header, host_.pages + page_count_, stream);

  if (shape.prefill_rows > 0) {
    int* tile_size = host_.tile_sizes;
    for (int left = shape.tasks; left > 0; left -= geometry_.tile_tasks)
      *tile_size++ = std::min(left, geometry_.tile_tasks);
    upload_range(device.tokens, host_.tokens, tile_size, stream);
  }
  return shape;
}

void StepBuffer::describe_rows(Step step, StepShape& shape) {
  const StepLimits& limits = geometry_.limits;
  invariant(std::ssize(step) <= limits.rows, "a step has at most max_num_seqs rows");
  const std::optional<ChunkLayout>& chunks = geometry_.layout.chunks;
  page_count_ = 0;
  DeviceRow* described = host_.rows;
  for (const Row& row : step) {
    invariant(row.phase == Phase::kPrefill || shape.prefill_rows == 0, "decoding rows come first");
    invariant(row.token_count() > 0 && shape.tokens + row.token_count() <= limits.tokens, "a step's tokens fit");
    invariant(row.position + row.token_count() <= limits.context, "a row fits the context");
    invariant(std::ranges::all_of(row.tokens, [&](Token token) { return token >= 0 && token < geometry_.vocabulary; }),
              "tokens are in the vocabulary");
    check_pages(row, geometry_.layout);

    *described++ = {.first_token = shape.tokens,
                    .token_count = row.token_count(),
                    .position = row.position,
                    .lane = row.lane,
                    .kv_pages = append_pages(row.kv_pages),
                    .read_state = row.read_state.empty() ? DeviceRow::kNoState : append_pages(row.read_state),
                    .write_state = append_pages(row.write_state),
                    .chunk_pages = append_pages(row.chunk_pages),
                    .chunk_position = chunks ? chunks->offset_of(row.position) : 0};
    std::ranges::copy(row.tokens, host_.tokens + shape.tokens);
    shape.tokens += row.token_count();
    ++(row.phase == Phase::kDecode ? shape.decode_rows : shape.prefill_rows);
  }
  std::fill(described, host_.rows + limits.rows, DeviceRow{});
}

int StepBuffer::append_pages(std::span<const Page> pages) {
  invariant(page_count_ + std::ssize(pages) <= geometry_.max_pages, "rows list no more pages than their contexts need");
  std::ranges::copy(pages, host_.pages + page_count_);
  return std::exchange(page_count_, page_count_ + static_cast<int>(pages.size()));
}

// Draws come first and then scored tokens, as StepResult has them.
void StepBuffer::describe_tasks(Step step, SampleTask* tasks) {
  const auto clamp_top = [&](int count) {
    return static_cast<uint8_t>(std::min({count, kMaxTopLogprobs, geometry_.vocabulary}));
  };
  draw_count_ = score_count_ = 0;
  for (size_t i = 0; i < step.size(); ++i) {
    const Row& row = step[i];
    if (!row.draws && row.phase == Phase::kPrefill) continue;
    tasks[draw_count_++] = {.source = host_.rows[i].first_token + row.token_count() - 1,
                            .draws = true,
                            .scores = row.top_logprobs.has_value(),
                            .top_count = clamp_top(row.top_logprobs.value_or(0)),
                            .lane = row.lane,
                            .position = row.position + row.token_count()};
  }
  for (size_t i = 0; i < step.size(); ++i) {
    const Row& row = step[i];
    invariant(row.first_scored + row.scored.size() <= row.tokens.size() || row.scored.empty(),
              "scored tokens follow the row's");
    int source = host_.rows[i].first_token + row.first_scored;
    for (const Token token : row.scored) {
      tasks[draw_count_ + score_count_++] = {
          .source = source++, .scores = true, .top_count = clamp_top(row.top_scored_logprobs), .given = token};
    }
  }
}

void StepBuffer::record(cudaStream_t stream) { check(cudaEventRecord(done_.get(), stream)); }

StepResult StepBuffer::collect() {
  check(cudaEventSynchronize(done_.get()));
  const ScoredToken* scored = results_ + draw_count_;
  return {.drawn = {static_cast<const ScoredToken*>(results_), scored},
          .scored = {scored, scored + score_count_},
          .distinct_experts = *distinct_experts_};
}

}  // namespace headrace::cuda
