#include "backend/cuda/step/step_buffer.h"

#include <algorithm>
#include <utility>

#include "backend/arena.h"
#include "core/constraint.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

// Copies [first, last) of the host's description to the same place in the device's.
void upload_range(void* device, const void* first, const void* last, cudaStream_t stream) {
  const size_t bytes = static_cast<const std::byte*>(last) - static_cast<const std::byte*>(first);
  if (bytes > 0) check(cudaMemcpyAsync(device, first, bytes, cudaMemcpyHostToDevice, stream));
}

uint8_t clamp_top(int count) { return static_cast<uint8_t>(std::min(count, kMaxTopLogprobs)); }

}  // namespace

StepBuffer::StepBuffer(const StepGeometry& geometry, const StepDescription& device, const uint32_t* masks,
                       bool traces_drafts)
    : geometry_(geometry), device_(device), masks_(masks) {
  const auto carve = [&](void* base) {
    Carver carver(base);
    host_ = geometry_.carve_description(carver);
    runs_ = carver.take<Run>(geometry_.limits.rows);
    drawn_ = carver.take<ScoredToken>(geometry_.max_decode_tokens());
    scored_ = carver.take<ScoredToken>(geometry_.limits.tokens);
    if (traces_drafts) traced_ = carver.take<TracedDraft>(geometry_.limits.rows * kMaxDrafts);
    distinct_experts_ = carver.take<int>(1);
    return carver.bytes();
  };
  memory_ = allocate_pinned(carve(nullptr));
  carve(memory_.get());
}

const StepShape& StepBuffer::upload(Step step, const StepSize& agreed, cudaStream_t stream) {
  const int rows = static_cast<int>(step.size());
  invariant(rows <= geometry_.limits.rows, "a step has at most max_num_seqs rows");
  shape_ = {.agreed = agreed, .host_snapshots = host_.snapshots};
  counts_ = {};
  prefill_rows_.clear();
  *distinct_experts_ = 0;

  for (int i = 0; i < rows; ++i) {
    const Row& row = step[i];
    check_row(row);
    StepRow& described = host_.row(i) = {.row = describe_caches(row), .decodes = row.phase == Phase::kDecode};
    if (described.decodes) {
      const DecodeShape& before = shape_.decoding;
      shape_.decoding = {before.rows + 1, before.tokens + row.token_count(),
                         std::max(before.row_tokens, row.token_count())};
    } else {
      describe_prefill(row, described.row);
    }
    if (described.decodes || row.draws) describe_draws(row, described);
  }
  invariant(shape_.tokens() <= agreed.tokens && agreed.tokens <= geometry_.limits.tokens,
            "the agreed size covers the step, and fits");
  if (rows == 0 && agreed.tokens > 0) shape_.decoding = {.rows = 1, .tokens = 1};
  shape_.host_rows = prefill_rows_.data();
  *host_.header = {rows, shape_.prefill_tokens, counts_.scored, distinct_experts_};

  upload_range(&device_.row(rows - 1), &host_.row(rows - 1), host_.pages + counts_.pages, stream);
  upload_range(device_.snapshots, host_.snapshots, host_.snapshots + counts_.snapshots, stream);
  upload_range(device_.tokens, host_.tokens, host_.tokens + shape_.prefill_tokens, stream);
  upload_range(device_.next_tokens, host_.next_tokens, host_.next_tokens + shape_.prefill_tokens, stream);
  upload_range(device_.tasks, host_.tasks, host_.tasks + counts_.scored, stream);
  return shape_;
}

void StepBuffer::check_row(const Row& row) const {
  const StepLimits& limits = geometry_.limits;
  invariant(row.phase == Phase::kPrefill || shape_.prefill_rows == 0, "decoding rows come first");
  invariant(index_of(row.lane) >= 0 && index_of(row.lane) < limits.rows, "a lane is in range");
  invariant(row.token_count() > 0 && shape_.tokens() + row.token_count() <= limits.tokens, "a step's tokens fit");
  invariant(row.position + row.token_count() <= limits.context, "a row fits the context");
  invariant(row.drafts >= 0 && row.drafts < limits.decode_row_tokens && row.guess.count <= Guess::kMaxTokens,
            "a row's drafts fit");
  invariant(row.scored.empty() || row.first_scored + row.scored.size() <= row.tokens.size(),
            "scored tokens follow the row's");
  const std::span guess(row.guess.tokens, row.guess.count);
  for (const auto tokens : {row.tokens, row.scored, guess, {&row.following, 1}}) {
    invariant(std::ranges::all_of(tokens, [&](Token token) { return token >= 0 && token < geometry_.vocabulary; }),
              "tokens are in the vocabulary");
  }
  check_pages(row, geometry_.layout);
}

int StepBuffer::append_pages(std::span<const Page> pages) {
  std::ranges::copy(pages, host_.pages + counts_.pages);
  return std::exchange(counts_.pages, counts_.pages + static_cast<int>(pages.size()));
}

// Lists only the pages that the row can reach, which bounds them.
DeviceRow StepBuffer::describe_caches(const Row& row) {
  const CacheLayout& layout = geometry_.layout;
  const auto at_most = [](std::span<const Page> pages, size_t count) {
    return pages.first(std::min(pages.size(), count));
  };
  const int reach = row.position + row.token_count() + layout.drafter_reach;
  const int chunk_pages = layout.chunks ? layout.chunks->pages_for(0, geometry_.limits.context) : 0;
  return {.lane = row.lane,
          .kv_pages = append_pages(at_most(row.kv_pages, ceil_div(reach, layout.page_tokens))),
          .read_state = row.read_state.empty() ? DeviceRow::kNoState : append_pages(row.read_state),
          .write_state = append_pages(row.write_state),
          .chunk_pages = append_pages(at_most(row.chunk_pages, chunk_pages))};
}

void StepBuffer::describe_prefill(const Row& row, DeviceRow& described) {
  const std::optional<ChunkLayout>& chunks = geometry_.layout.chunks;
  const int first_token = shape_.prefill_tokens;
  described.first_token = first_token;
  described.token_count = row.token_count();
  described.position = row.position;
  described.chunk_position = chunks ? chunks->offset_of(row.position) : 0;
  described.first_snapshot = counts_.snapshots;
  described.snapshot_count = static_cast<int>(row.snapshots.size());
  prefill_rows_.push_back(described);
  for (const Snapshot& snapshot : row.snapshots) {
    host_.snapshots[counts_.snapshots++] = {snapshot.position, append_pages(snapshot.state)};
  }

  std::ranges::copy(row.tokens, host_.tokens + first_token);
  *std::ranges::copy(row.tokens.subspan(1), host_.next_tokens + first_token).out = row.following;
  int source = first_token + row.first_scored;
  for (const Token token : row.scored) {
    scored_[counts_.scored] = {};
    host_.tasks[counts_.scored] = {.source = source++,
                                   .kind = SampleTask::Kind::kScore,
                                   .scores = true,
                                   .top_count = clamp_top(row.top_scored_logprobs),
                                   .given = token,
                                   .result = scored_ + counts_.scored};
    ++counts_.scored;
  }
  ++shape_.prefill_rows;
  shape_.prefill_tokens += row.token_count();
  shape_.prefill_tasks += static_cast<int>(row.scored.size()) + (row.draws ? 1 : 0);
}

void StepBuffer::describe_draws(const Row& row, StepRow& described) {
  const int draws = described.decodes ? row.token_count() : 1;
  described.draws = true;
  described.scores = row.top_logprobs.has_value();
  described.top_count = clamp_top(row.top_logprobs.value_or(0));
  described.drafts = draws - 1;
  described.guess = row.guess;
  described.proposes = row.proposes;
  described.min_confidence = row.min_confidence;
  described.run = runs_ + counts_.runs;
  described.drawn = drawn_ + counts_.drawn;
  std::fill_n(described.drawn, draws, ScoredToken{});
  if (traced_ != nullptr) {
    described.traced = traced_ + counts_.runs * kMaxDrafts;
    std::fill_n(described.traced, kMaxDrafts, TracedDraft{});
  }
  if (row.constrained) {
    described.masks = masks_ + int64_t{shape_.masks} * mask_words(geometry_.vocabulary);
    shape_.masks += draws;
  }
  if (row.proposes > 0)
    shape_.proposals = {shape_.proposals.seats + 1, std::max(shape_.proposals.drafts, row.proposes)};
  ++counts_.runs;
  counts_.drawn += draws;
}

void StepBuffer::end(const Traffic& traffic, cudaStream_t stream) {
  traffic_ = traffic;
  check(cudaEventRecord(done(), stream));
}

StepResult StepBuffer::result() const {
  StepResult result{.runs = {runs_, runs_ + counts_.runs},
                    .scored = {scored_, scored_ + counts_.scored},
                    .distinct_experts = *distinct_experts_,
                    .traffic = traffic_};
  result.drawn.reserve(counts_.drawn);
  for (int i = 0; i < host_.header->rows; ++i) {
    const StepRow& row = host_.row(i);
    if (!row.draws) continue;
    result.drawn.insert(result.drawn.end(), row.drawn, row.drawn + row.run->count);
    if (row.traced != nullptr)
      result.traced.insert(result.traced.end(), row.traced, row.traced + row.run->proposal.count);
  }
  return result;
}

}  // namespace headrace::cuda
