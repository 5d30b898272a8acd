#include "backend/cpu/network.h"

#include <algorithm>

#include "blocks/cost.h"

namespace headrace::cpu {
namespace {

// Enough for the products to be bound by arithmetic. Each routed expert sees only a share of the tokens.
int pass_tokens(const Model& model, const BackendOptions& options) {
  const int ample = Workspace::kRows * (count_expert_blocks(model) > 0 ? 8 : 4);
  return std::clamp(options.max_num_batched_tokens, BlockDrafter::kMaxBlockSize, ample);
}

}  // namespace

Network::Network(const Model& model, const BackendOptions& options, WeightStore& weights, Executor& executor)
    : model_(model), executor_(executor), max_tokens_(pass_tokens(model, options)), final_norm_(model.logits.norm) {
  const CacheLayout layout = lay_out_cache(model);
  LayerSetup setup{.model = model,
                   .layout = layout,
                   .weights = weights,
                   .max_tokens = max_tokens_,
                   .threads = executor.pool().size()};
  stream_.emplace(model, max_tokens_, setup.scratch);
  input_ = setup.add_buffer(model.hidden_size);
  setup.rotations = setup.add_buffer(Workspace::kMaxHeadSize);
  if (model.drafter) features_.emplace(model.drafter->features, setup);

  for (const Block& block : model.blocks) layers_.push_back(setup.make_transient(block));
  target_experts_ = setup.routed_experts;
  head_.emplace(weights.add(model.logits.head), setup);
  if (model.drafter) {
    proposer_ =
        std::visit([&](const auto& body) { return make_proposer(body, head_->matrix(), setup); }, model.drafter->body);
  }
  reached_experts_.resize(setup.routed_experts);
  scratch_bytes_ = std::max(setup.transient_bytes, setup.scratch.bytes());
}

StepResult Network::run(std::span<Turn> turns, const StepSize& agreed, std::byte* arena) {
  left_ = agreed;
  std::ranges::fill(reached_experts_, 0);
  int filled = 0;
  for (Turn& turn : turns) {
    const Row& row = turn.row();
    for (int done = 0; done < turn.tokens(); done += segments_.back().tokens) {
      // A decoding row stays whole, since its caches can roll back only within their last call.
      if (filled + (row.phase == Phase::kDecode ? turn.tokens() : 1) > max_tokens_) {
        run_pass(arena);
        filled = 0;
      }
      const int tokens = std::min(turn.tokens() - done, max_tokens_ - filled);
      segments_.push_back({.row = &row, .first_token = filled, .tokens = tokens, .position = row.position + done});
      turns_.push_back(&turn);
      filled += tokens;
    }
  }
  while (left_.tokens > 0) run_pass(arena);

  StepResult result{.distinct_experts = std::ranges::count(std::span(reached_experts_).first(target_experts_), 1),
                    .traffic = executor_.exchange().take_traffic()};
  for (const Turn& turn : turns) turn.report(result);
  return result;
}

// All groups make the same passes, without knowing one another's rows: a pass that leaves tokens over is full, but for
// less than a decoding row.
int Network::next_peer_tokens() {
  const int most = std::min(left_.tokens, max_tokens_);
  left_.tokens -= left_.tokens == most ? most : most - std::max(left_.decoding_row_tokens - 1, 0);
  return most;
}

void Network::run_pass(std::byte* arena) {
  const Pass pass{.segments = segments_,
                  .tokens = segments_.empty() ? 0 : segments_.back().first_token + segments_.back().tokens,
                  .peer_tokens = next_peer_tokens(),
                  .residual = stream_->sum(executor_),
                  .input = executor_.rows(input_),
                  .arena = arena,
                  .reached_experts = reached_experts_};
  embed(pass);
  int site = 0;
  for (const auto& layer : layers_) layer->run(pass, read_stream(pass, site++), executor_);
  const Rows last = read_stream(pass, site);

  list_readings();
  for (auto first = readings_.begin(), end = first; first != readings_.end(); first = end) {
    for (int rows = 0; end != readings_.end() && rows + end->tokens <= head_->rows(); rows += end++->tokens) {
      end->first_row = rows;
    }
    read_logits(pass, last, {first, end});
  }
  if (proposer_) proposer_->follow(pass, turns_, features_->finish(pass.tokens, executor_), executor_);
  segments_.clear();
  turns_.clear();
}

// The table is read where it lies, so only the rows in use become resident, and none if the head has them all.
void Network::embed(const Pass& pass) {
  const Weight& table = model_.embedding.table;
  const bool is_in_head = model_.logits.head.name == table.name && !model_.logits.head.slice;
  for (size_t index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    executor_.for_tokens(segment.tokens, [&](int i) {
      const Token token = turns_[index]->token(segment.done() + i);
      float* out = pass.residual[segment.first_token + i];
      if (is_in_head) return read_row(*head_->matrix(), token, out);
      read_row(table, token, out);
    });
  }
}

Rows Network::read_stream(const Pass& pass, int site) {
  if (features_) features_->offer(site, /*is_mix=*/false, pass.residual, pass.tokens, executor_);
  const Rows mix = stream_->read(site, pass.tokens, executor_);
  if (features_) features_->offer(site, /*is_mix=*/true, mix, pass.tokens, executor_);
  return mix;
}

void Network::list_readings() {
  readings_.clear();
  for (size_t index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    Turn* turn = turns_[index];
    for (int i = 0; i < segment.tokens; ++i) {
      const int scored = segment.done() + i - segment.row->first_scored;
      if (scored >= 0 && scored < std::ssize(segment.row->scored)) {
        readings_.push_back({turn, segment.first_token + i, 1, scored});
      }
    }
    if (segment.ends_row() && turn->draws() > 0) {
      readings_.push_back({turn, segment.first_token + segment.tokens - turn->draws(), turn->draws()});
    }
  }
}

// A row draws one token after another and stops at its first rejected draft, so penalties need no rollback.
void Network::read_logits(const Pass& pass, Rows source, std::span<const Reading> readings) {
  const int count = static_cast<int>(readings.size());
  executor_.for_tokens(count, [&](int index) {
    const Reading& reading = readings[index];
    for (int i = 0; i < reading.tokens; ++i) {
      final_norm_.apply(source[reading.first_token + i], pass.input[reading.first_row + i]);
    }
  });
  head_->project(pass.input, readings.back().first_row + readings.back().tokens, executor_);
  executor_.pool().run(count, [&](int index, int thread) {
    const Reading& reading = readings[index];
    int row = reading.first_row;
    if (reading.scored) return reading.turn->score(*reading.scored, head_->logits(row, thread, executor_));
    while (reading.turn->draw(head_->logits(row, thread, executor_))) ++row;
  });
}

}  // namespace headrace::cpu
