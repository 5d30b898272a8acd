#include "engine/fake_backend.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "core/portable.h"

namespace headrace {
namespace {

constexpr uint64_t kOverflow = ~uint64_t{0};
constexpr uint64_t kLeftover = kOverflow;  // Like NaN, it spreads from wherever it is read.

uint64_t mix(uint64_t hash, uint64_t value) {
  const bool overflows = hash == kOverflow || value == kOverflow || value == uint64_t{kOverflowingToken};
  return overflows ? kOverflow : random_bits(hash, value);
}

uint64_t mix_all(uint64_t hash, std::span<const Token> tokens) {
  for (const Token token : tokens) hash = mix(hash, token);
  return hash;
}

uint64_t start_history(const Sampling& sampling, std::span<const Token> prompt) {
  return mix(mix_all(sampling.distribution.seed, prompt), kFakeVocabulary + 1);
}

ScoredToken score(uint64_t context, Token token, std::optional<int> top_logprobs) {
  return {.token = token,
          .logprob = top_logprobs ? -random_unit(context, token) : 0,
          .top_count = top_logprobs.value_or(0),
          .finite = context != kOverflow};
}

ScoredToken draw(uint64_t context, uint64_t& history, std::optional<int> top_logprobs) {
  const auto token = static_cast<Token>(mix(context, history) % kFakeVocabulary);
  history = mix(history, token);
  return score(context, token, top_logprobs);
}

template <typename T>
std::vector<T> copy(std::span<const T> values) {
  return {values.begin(), values.end()};
}

}  // namespace

Progress baseline(const Generation& generation) {
  const std::vector<Token>& prompt = generation.prompt;
  Progress result{.finish = FinishReason::kLength};
  uint64_t context = mix(0, prompt[0]);
  for (const Token token : std::span(prompt).subspan(1)) {
    if (generation.prompt_logprobs) {
      if (context == kOverflow) return {.finish = FinishReason::kNonFinite};
      result.prompt.push_back(score(context, token, generation.prompt_logprobs));
    }
    context = mix(context, token);
  }
  uint64_t history = start_history(generation.sampling, prompt);
  while (std::ssize(result.tokens) < generation.max_tokens && result.finish == FinishReason::kLength) {
    if (context == kOverflow) {
      result.finish = FinishReason::kNonFinite;
      break;
    }
    const Token token = result.tokens.emplace_back(draw(context, history, generation.logprobs)).token;
    if (std::ranges::count(generation.stop_tokens, token) > 0) result.finish = FinishReason::kStop;
    context = mix(context, token);
  }
  return result;
}

FakeBackend::FakeBackend(const BackendOptions& options, int page_tokens, int state_pages,
                         std::optional<ChunkLayout> chunks)
    : options_(options),
      capacity_{.layout = {.page_tokens = page_tokens, .state_pages = state_pages, .chunks = chunks},
                .pages = *options.pages},
      pages_(*options.pages, std::vector<uint64_t>(std::max(page_tokens, chunks ? chunks->page_tokens : 0), kLeftover)),
      lanes_(options.max_num_seqs) {
  capacity_.max_model_len = static_cast<int>(capacity_.layout.tokens_in(capacity_.pages));
}

void FakeBackend::bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
                       std::span<const Token> output) {
  for (const auto& step : queue_) {
    for (const QueuedRow& queued : step) EXPECT_NE(queued.row.lane, lane) << "bound while a step uses it";
  }
  lanes_.at(index_of(lane)) = {.history = mix_all(start_history(sampling, prompt), output)};
}

void FakeBackend::launch(Step step) {
  EXPECT_LT(steps_in_flight(), kMaxStepsInFlight);
  EXPECT_TRUE(std::ranges::is_sorted(step, {}, &Row::phase)) << "decoding rows come first";
  check_ownership(step);
  std::vector<QueuedRow>& queued = queue_.emplace_back();
  std::set<Lane> lanes;
  int tokens = 0;
  for (const Row& row : step) {
    EXPECT_TRUE(lanes.insert(row.lane).second) << "a lane has one row";
    EXPECT_GT(row.token_count(), 0);
    EXPECT_TRUE(row.phase == Phase::kPrefill || (row.draws && row.tokens.empty()));
    if (const auto& chunks = capacity_.layout.chunks) {
      EXPECT_LE(row.token_count(), chunks->room_at(row.position)) << "a row lies within one chunk";
    }
    tokens += row.token_count();
    queued.push_back({row, copy(row.tokens), copy(row.scored), copy(row.kv_pages), copy(row.chunk_pages),
                      copy(row.read_state), copy(row.write_state)});
  }
  EXPECT_LE(tokens, options_.max_num_batched_tokens);
}

// No page may belong to two lanes among the steps in flight.
void FakeBackend::check_ownership(Step step) const {
  std::map<Page, Lane> owners;
  const auto claim = [&](Lane lane, std::initializer_list<std::span<const Page>> lists) {
    for (const auto pages : lists) {
      for (const Page page : pages) EXPECT_EQ(owners.emplace(page, lane).first->second, lane) << "page has two owners";
    }
  };
  for (const auto& earlier : queue_) {
    for (const QueuedRow& queued : earlier)
      claim(queued.row.lane, {queued.kv_pages, queued.chunk_pages, queued.write_state});
  }
  for (const Row& row : step) claim(row.lane, {row.kv_pages, row.chunk_pages, row.write_state});
}

StepResult FakeBackend::collect() {
  if (before_collect) before_collect();
  StepResult result{.distinct_experts = std::ssize(queue_.at(0))};
  for (const QueuedRow& queued : queue_.front()) run(queued, result);
  queue_.pop_front();
  return result;
}

void FakeBackend::run(const QueuedRow& queued, StepResult& result) {
  const Row& row = queued.row;
  LaneState& lane = lanes_.at(index_of(row.lane));
  for (size_t block = 0; block < queued.write_state.size(); ++block) {
    pages_.at(index_of(queued.write_state[block]))[0] =
        queued.read_state.empty() ? 0 : pages_.at(index_of(queued.read_state.at(block)))[0];
  }
  const std::vector<Token> tokens = row.phase == Phase::kDecode ? std::vector{lane.last_drawn} : queued.tokens;
  std::vector<uint64_t> contexts;
  contexts.reserve(tokens.size());
  for (const Token token : tokens) {
    contexts.push_back(advance(queued, row.position + static_cast<int>(contexts.size()), token));
  }
  for (size_t index = 0; index < queued.scored.size(); ++index) {
    result.scored.push_back(
        score(contexts.at(row.first_scored + index), queued.scored[index], row.top_scored_logprobs));
  }
  if (row.draws)
    lane.last_drawn = result.drawn.emplace_back(draw(contexts.back(), lane.history, row.top_logprobs)).token;
}

// Returns the hash of the tokens up to `position`, if the KV pages, the chunk pages and every state page agree on it.
uint64_t FakeBackend::advance(const QueuedRow& queued, int position, Token token) {
  ++tokens_run_;
  const int page_tokens = capacity_.layout.page_tokens;
  const auto kv = [&](int at) -> uint64_t& {
    return pages_.at(index_of(queued.kv_pages.at(at / page_tokens)))[at % page_tokens];
  };
  kv(position) = token;
  uint64_t context = 0;
  const std::optional<ChunkLayout>& chunks = capacity_.layout.chunks;
  for (int at = 0; at <= position; ++at) {
    context = mix(context, kv(at));
    if (!chunks || at < position - chunks->offset_of(position)) continue;
    const int offset = chunks->offset_of(at);
    uint64_t& cached =
        pages_.at(index_of(queued.chunk_pages.at(offset / chunks->page_tokens)))[offset % chunks->page_tokens];
    if (at == position) cached = context;
    if (cached != context) context = kOverflow;
  }
  EXPECT_EQ(std::ssize(queued.write_state), capacity_.layout.state_pages);
  for (const Page page : queued.write_state) {
    uint64_t& state = pages_.at(index_of(page))[0];
    state = mix(state, token);
    if (state != context) context = kOverflow;
  }
  return context;
}

HardwareLimits FakeBackend::measure_limits() {
  EXPECT_EQ(steps_in_flight(), 0);
  return {.read_bytes_per_second = 1e9};
}

}  // namespace headrace
