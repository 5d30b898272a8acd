#include "backend/rig.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "blocks/cost.h"
#include "core/constraint.h"
#include "core/error.h"

namespace headrace::testing {
namespace {

// Leaves the first `count` tokens in `row`, and returns a row of the others.
Row split(Row& row, int count) {
  Row rest = row;
  const int scored = std::clamp<int>(count - row.first_scored, 0, std::ssize(row.scored));
  row.tokens = row.tokens.first(count);
  row.scored = row.scored.first(scored);
  row.first_scored = std::min(row.first_scored, count - 1);
  row.draws = row.constrained = false;
  row.proposes = 0;
  row.following = rest.tokens[count];
  rest.position += count;
  rest.tokens = rest.tokens.subspan(count);
  rest.scored = rest.scored.subspan(scored);
  rest.first_scored = std::max(rest.first_scored - count, 0);
  rest.read_state = rest.write_state;
  return rest;
}

}  // namespace

Row Sequence::prefill(int count) {
  const std::span<const Token> rest = std::span(prompt).subspan(position);
  Row row = decode();
  row.phase = Phase::kPrefill;
  row.tokens = rest.first(count);
  row.draws = count == std::ssize(rest);
  row.constrained = row.constrained && row.draws;
  row.following = row.draws ? 0 : rest[count];
  row.scored = rest.subspan(1, row.draws ? count - 1 : count);
  row.top_scored_logprobs = top_logprobs.value_or(0);
  position = row.position + count;
  return row;
}

Row Sequence::decode(int drafts) {
  const std::span<const Page> read_state = std::span(state).first(position == 0 ? 0 : state.size());
  return {.lane = lane,
          .phase = Phase::kDecode,
          .position = std::exchange(position, position + 1 + drafts),
          .kv_pages = kv_pages,
          .chunk_pages = chunk_pages,
          .read_state = read_state,
          .write_state = state,
          .draws = true,
          .top_logprobs = top_logprobs,
          .constrained = allows != nullptr,
          .drafts = drafts};
}

std::vector<Token> Sequence::text() const {
  std::vector<Token> tokens = tokens_of(scores);
  tokens.insert(tokens.begin(), prompt.front());
  return tokens;
}

void Sequence::extend(std::span<const Token> more) {
  prompt = text();
  prompt.append_range(more);
}

Rig::Rig(Device device, const Model& model, BackendOptions options)
    : vocabulary_size_(model.vocabulary_size), sequences_(options.max_num_seqs) {
  options.max_model_len = model.max_positions;
  options.pages = options.max_num_seqs * lay_out_cache(model).pages_for(model.max_positions);
  backend_ = make_backend(device, model, options);
}

Sequence& Rig::seat(int lane, std::span<const Token> prompt, const Sampling& sampling, std::span<const Token> output) {
  Sequence& sequence = sequences_[lane] = {.lane = Lane{lane}, .prompt = {prompt.begin(), prompt.end()}};
  sequence.prompt.append_range(output);
  backend_->bind(sequence.lane, sampling, prompt, output);

  // Pages are dealt from both ends of the share in turn, so that consecutive ones are not adjacent.
  const Capacity& capacity = backend_->capacity();
  const int share = capacity.pages / static_cast<int>(sequences_.size());
  const CacheLayout& layout = capacity.layout;
  const int last_chunk_page =
      layout.state_pages + (layout.chunks ? layout.chunks->pages_for(0, capacity.max_model_len) : 0);
  for (int i = 0; i < share; ++i) {
    const Page page{lane * share + (i % 2 == 0 ? i / 2 : share - 1 - i / 2)};
    (i == 0 || i > last_chunk_page ? sequence.kv_pages
     : i <= layout.state_pages     ? sequence.state
                                   : sequence.chunk_pages)
        .push_back(page);
  }
  return sequence;
}

int Rig::room_at(int position) const {
  const Capacity& capacity = backend_->capacity();
  const int left = capacity.max_model_len - position;
  return capacity.layout.chunks ? std::min(left, capacity.layout.chunks->room_at(position)) : left;
}

void Rig::submit(std::vector<Row> rows, std::optional<StepSize> agreed) {
  backend_->launch(rows, agreed.value_or(StepSize::of(rows)));
  drain();
  if (std::ranges::any_of(rows, &Row::constrained)) {
    backend_->constrain([&](std::span<uint32_t> masks) { fill_masks(rows, masks); });
  }
  in_flight_ = std::move(rows);
}

// The bits beyond the vocabulary are set, and must be ignored.
void Rig::fill_masks(const std::vector<Row>& rows, std::span<uint32_t> masks) const {
  std::vector<uint32_t> words;
  for (const Row& row : rows) {
    const Sequence& sequence = sequences_[index_of(row.lane)];
    for (int position = sequence.position - row.drafts; row.constrained && position <= sequence.position; ++position) {
      const size_t first = words.size();
      words.resize(first + mask_words(vocabulary_size_), ~0U);
      for (Token token = 0; token < vocabulary_size_; ++token) {
        if (!sequence.allows(position, token)) words[first + token / 32] ^= 1U << token % 32;
      }
    }
  }
  ASSERT_GE(masks.size(), words.size());
  std::ranges::copy(words, masks.begin());
}

StepResult Rig::drain() {
  if (!in_flight_) return {};
  StepResult result = backend_->collect();
  size_t scored = 0;
  size_t runs = 0;
  size_t drawn = 0;
  size_t traced = 0;
  for (const Row& row : *in_flight_) {
    Sequence& sequence = sequences_[index_of(row.lane)];
    for (const Token token : row.scored) {
      sequence.scores.push_back(result.scored.at(scored++));
      EXPECT_EQ(sequence.scores.back().token, token);
    }
    if (!row.draws) continue;
    const Run& run = sequence.runs.emplace_back(result.runs.at(runs++));
    for (int i = 0; i < run.count; ++i) sequence.scores.push_back(result.drawn.at(drawn++));
    if (row.phase == Phase::kDecode) sequence.position -= row.token_count() - run.count;
    for (int i = 0; i < run.proposal.count && !result.traced.empty(); ++i) {
      sequence.proposals[static_cast<int>(sequence.scores.size())].push_back(result.traced.at(traced++));
    }
  }
  EXPECT_EQ(result.scored.size(), scored);
  EXPECT_EQ(result.runs.size(), runs);
  EXPECT_EQ(result.drawn.size(), drawn);
  EXPECT_EQ(result.traced.size(), traced);
  in_flight_.reset();
  return result;
}

StepResult Rig::run(std::vector<Row> rows) {
  const auto& chunks = backend_->capacity().layout.chunks;
  std::vector<Row> later;
  for (Row& row : rows) {
    if (chunks && row.token_count() > chunks->room_at(row.position))
      later.push_back(split(row, chunks->room_at(row.position)));
  }
  submit(std::move(rows));
  StepResult result = drain();
  if (later.empty()) return result;
  const StepResult rest = run(later);
  append(result.drawn, rest.drawn);
  append(result.scored, rest.scored);
  result.distinct_experts = std::max(result.distinct_experts, rest.distinct_experts);
  return result;
}

Scores Rig::finish_alone(Sequence& sequence, int decode_steps) {
  if (sequence.position < std::ssize(sequence.prompt)) run({sequence.prefill()});
  for (int step = 0; step < decode_steps; ++step) run({sequence.decode()});
  return sequence.scores;
}

Scores Rig::score_rest(Sequence& sequence) {
  Row row = sequence.prefill();
  row.draws = false;
  return run({row}).scored;
}

Scores Rig::all_scores() const {
  Scores all;
  for (const Sequence& sequence : sequences_) append(all, sequence.scores);
  return all;
}

Sampling forcing(Token token) { return {.distribution = {.temperature = 0}, .biased = {{token, 100}}}; }

std::vector<Token> tokens_of(const Scores& scores) {
  std::vector<Token> tokens(scores.size());
  std::ranges::transform(scores, tokens.begin(), &ScoredToken::token);
  return tokens;
}

::testing::AssertionResult identical(const Scores& actual, const Scores& expected) {
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "the counts of scores differ";
  const auto same = [](const auto& a, const auto& b) { return a.token == b.token && a.logprob == b.logprob; };
  for (size_t i = 0; i < actual.size(); ++i) {
    const ScoredToken& a = actual[i];
    const ScoredToken& b = expected[i];
    if (!a.finite || !b.finite) return ::testing::AssertionFailure() << "score " << i << " is not finite";
    if (!same(a, b) || a.rank != b.rank || !std::equal(a.top, a.top + a.top_count, b.top, b.top + b.top_count, same)) {
      return ::testing::AssertionFailure()
             << "score " << i << " of " << actual.size() << " is token " << a.token << " at " << a.logprob
             << ", expected token " << b.token << " at " << b.logprob;
    }
  }
  return ::testing::AssertionSuccess();
}

double mean_error(const Scores& actual, const Scores& expected, const Model& model) {
  if (tokens_of(actual) != tokens_of(expected)) return INFINITY;
  std::vector<double> errors(actual.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    errors[i] = std::abs(actual[i].logprob - expected[i].logprob);
    if (!actual[i].finite || !expected[i].finite || !std::isfinite(errors[i])) return INFINITY;
  }
  std::ranges::sort(errors);
  if (count_expert_blocks(model) > 0) errors.resize(errors.size() - errors.size() / 10);
  return std::reduce(errors.begin(), errors.end()) / static_cast<double>(errors.size());
}

std::optional<std::string> why_unavailable(Device device) {
  try {
    resolve_device(device);
    return std::nullopt;
  } catch (const SetupError& error) {
    return error.what();
  }
}

}  // namespace headrace::testing
