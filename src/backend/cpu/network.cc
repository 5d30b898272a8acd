#include "backend/cpu/network.h"

#include <algorithm>

#include "blocks/cost.h"

namespace headrace::cpu {
namespace {

constexpr int kLogitRows = 96;

// Enough for the products to be bound by arithmetic. Each routed expert sees only a share of the tokens.
int pass_tokens(const Model& model) { return Workspace::kRows * (count_expert_blocks(model) > 0 ? 8 : 4); }

}  // namespace

Network::Network(const Model& model, const BackendOptions& options, WeightStore& weights, Executor& executor)
    : model_(model),
      executor_(executor),
      max_tokens_(std::min(options.max_num_batched_tokens, pass_tokens(model))),
      final_norm_(model.logits.norm) {
  const CacheLayout layout = lay_out_cache(model);
  LayerSetup setup{.model = model, .layout = layout, .weights = weights, .max_tokens = max_tokens_};
  stream_.emplace(model, max_tokens_, setup.scratch);
  input_ = setup.add_buffer(model.hidden_size);
  setup.rotations = setup.add_buffer(Workspace::kMaxHeadSize);

  const ScratchPlan lasting = setup.scratch;
  for (const Block& block : model.blocks) {
    layers_.push_back(std::visit([&](const auto& kind) { return make_layer(kind, setup); }, block));
    scratch_bytes_ = std::max(scratch_bytes_, setup.scratch.bytes());
    setup.scratch = lasting;
  }
  reached_experts_.resize(setup.routed_experts);

  head_ = weights.add(model.logits.head);
  logits_ = setup.scratch.add(std::min(kLogitRows, max_tokens_), model.vocabulary_size);
  sampler_rows_ = setup.scratch.add(2 * executor.pool().size(), model.vocabulary_size);
  scratch_bytes_ = std::max(scratch_bytes_, setup.scratch.bytes());
}

StepResult Network::run(Step step, std::byte* arena, std::span<Sampler> samplers) {
  // Readings point into the result, so it must not move as it grows.
  StepResult result;
  size_t scored = 0;
  for (const Row& row : step) scored += row.scored.size();
  result.drawn.reserve(step.size());
  result.scored.reserve(scored);
  std::ranges::fill(reached_experts_, 0);

  int filled = 0;
  for (const Row& row : step) {
    for (int done = 0; done < row.token_count();) {
      const int tokens = std::min(row.token_count() - done, max_tokens_ - filled);
      segments_.push_back({.row = &row, .first_token = filled, .tokens = tokens, .position = row.position + done});
      done += tokens;
      filled = (filled + tokens) % max_tokens_;
      if (filled == 0) run_pass(arena, samplers, result);
    }
  }
  if (filled > 0) run_pass(arena, samplers, result);
  result.distinct_experts = std::ranges::count(reached_experts_, 1);
  return result;
}

void Network::run_pass(std::byte* arena, std::span<Sampler> samplers, StepResult& result) {
  const Pass pass{.segments = segments_,
                  .tokens = segments_.back().first_token + segments_.back().tokens,
                  .residual = stream_->sum(executor_),
                  .input = executor_.rows(input_),
                  .arena = arena,
                  .reached_experts = reached_experts_};
  embed(pass, samplers);
  int site = 0;
  for (const auto& layer : layers_) layer->run(pass, stream_->read(site++, pass.tokens, executor_), executor_);
  const Rows last = stream_->read(site, pass.tokens, executor_);

  list_readings(result);
  const size_t tile = std::min(kLogitRows, max_tokens_);
  for (size_t first = 0; first < readings_.size(); first += tile) {
    read_logits(pass, last, std::span(readings_).subspan(first, std::min(tile, readings_.size() - first)), samplers);
  }
  segments_.clear();
}

// The table is read where it lies, so only the rows in use ever become resident.
void Network::embed(const Pass& pass, std::span<const Sampler> samplers) {
  for (const Segment& segment : pass.segments) {
    const Row& row = *segment.row;
    executor_.for_tokens(segment.tokens, [&](int i) {
      const Token token = row.phase == Phase::kDecode ? samplers[index_of(row.lane)].last_token()
                                                      : row.tokens[segment.position - row.position + i];
      read_row(model_.embedding.table, token, pass.residual[segment.first_token + i]);
    });
  }
}

void Network::list_readings(StepResult& result) {
  readings_.clear();
  for (const Segment& segment : segments_) {
    const Row& row = *segment.row;
    for (int i = 0; i < segment.tokens; ++i) {
      const int in_row = segment.position - row.position + i;
      if (const int scored = in_row - row.first_scored; scored >= 0 && scored < std::ssize(row.scored)) {
        readings_.push_back({segment.first_token + i, &row, &row.scored[scored], &result.scored.emplace_back()});
      }
      if (in_row == row.token_count() - 1 && (row.draws || row.phase == Phase::kDecode)) {
        readings_.push_back({segment.first_token + i, &row, nullptr, &result.drawn.emplace_back()});
      }
    }
  }
}

void Network::read_logits(const Pass& pass, Rows source, std::span<const Reading> readings,
                          std::span<Sampler> samplers) {
  const int count = static_cast<int>(readings.size());
  const Rows logits = executor_.rows(logits_);
  const Rows spare = executor_.rows(sampler_rows_);
  executor_.for_tokens(count, [&](int i) { final_norm_.apply(source[readings[i].token], pass.input[i]); });
  executor_.multiply({{head_, pass.input, logits, count}});
  executor_.pool().run(count, [&](int i, int thread) {
    const Reading& reading = readings[i];
    const Row& row = *reading.row;
    const LogitRow values{
        {logits[i], static_cast<size_t>(model_.vocabulary_size)}, spare[2 * thread], spare[2 * thread + 1]};
    *reading.result =
        reading.scored ? score_token(values, *reading.scored, row.top_scored_logprobs)
                       : samplers[index_of(row.lane)].draw(values, row.position + row.token_count(), row.top_logprobs);
  });
}

}  // namespace headrace::cpu
