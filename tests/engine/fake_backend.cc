#include "engine/fake_backend.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/portable.h"

namespace headrace {
namespace {

constexpr uint64_t kOverflow = ~uint64_t{0};
constexpr uint64_t kLeftover = kOverflow;  // Like NaN, it spreads from wherever it is read.
constexpr int kFollowingShift = 32;        // A KV entry is its token, and like a drafter's depends on the next one.
constexpr int kMaskWords = mask_words(kFakeVocabulary);
constexpr std::span<const uint32_t> kNoMask;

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

ScoredToken draw(uint64_t context, uint64_t& history, std::optional<int> top_logprobs, std::span<const uint32_t> mask) {
  auto token = static_cast<Token>(mix(context, history) % kFakeVocabulary);
  for (int tries = 0; tries < kFakeVocabulary && !mask.empty() && (mask[token / 32] >> token % 32 & 1) == 0; ++tries) {
    token = (token + 1) % kFakeVocabulary;
  }
  history = mix(history, token);
  return score(context, token, top_logprobs);
}

// Some proposals are cut short, as by a confidence head.
Drafts propose(uint64_t context, uint64_t history, int most) {
  Drafts drafts{.count = std::min(most, static_cast<int>(history % (2 * kMaxDrafts)))};
  for (Token& token : std::span(drafts.tokens, drafts.count)) {
    token = draw(context, history, {}, kNoMask).token;
    context = mix(context, token);
    if (context % 3 == 0) token = (token + 1) % kFakeVocabulary;
  }
  return drafts;
}

template <typename T>
std::vector<T> copy(std::span<const T> values) {
  return {values.begin(), values.end()};
}

}  // namespace

void FakeConstraint::fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) {
  ASSERT_EQ(masks.size(), (1 + drafts.size()) * kMaskWords);
  if (rule.before_masks) rule.before_masks();
  for (int ahead = 0; ahead <= std::ssize(drafts); ++ahead) {
    const uint64_t hash = mix_all(hash_, drafts.first(ahead));
    for (int word = 0; word < kMaskWords; ++word) {
      masks[ahead * kMaskWords + word] = count_ + ahead < rule.restricted ? random_bits(hash, word) | 1 : ~0U;
    }
  }
}

void FakeConstraint::advance(Token token) {
  if (++count_ == rule.throws_at) throw std::runtime_error("the grammar is too ambiguous");
  hash_ = mix(hash_, token);
}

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
  const auto* given = dynamic_cast<const FakeConstraint*>(generation.constraint.get());
  FakeConstraint constraint({.restricted = given != nullptr ? given->rule.restricted : 0});
  while (std::ssize(result.tokens) < generation.max_tokens && result.finish == FinishReason::kLength) {
    if (context == kOverflow) {
      result.finish = FinishReason::kNonFinite;
      break;
    }
    std::array<uint32_t, kMaskWords> mask{};
    constraint.fill_masks({}, mask);
    const Token token = result.tokens.emplace_back(draw(context, history, generation.logprobs, mask)).token;
    constraint.advance(token);
    if (std::ranges::contains(generation.stop_tokens, token)) result.finish = FinishReason::kStop;
    context = mix(context, token);
  }
  return result;
}

FakeBackend::FakeBackend(const BackendOptions& options, int page_tokens, int state_pages,
                         std::optional<ChunkLayout> chunks)
    : options_(options),
      capacity_{.layout = {.page_tokens = page_tokens, .state_pages = state_pages, .chunks = chunks},
                .pages = *options.pages,
                .spill_pages = static_cast<int>(options.spill_bytes)},
      pages_(capacity_.pages + capacity_.spill_pages,
             std::vector<uint64_t>(std::max(page_tokens, chunks ? chunks->page_tokens : 0), kLeftover)),
      lanes_(options.max_num_seqs) {
  capacity_.layout.page_bytes = static_cast<int64_t>(std::span(pages_.front()).size_bytes());
  capacity_.layout.drafter_reach = kFakeReach;
  capacity_.max_model_len = static_cast<int>(capacity_.layout.tokens_in(capacity_.pages));
}

void FakeBackend::bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
                       std::span<const Token> output) {
  EXPECT_FALSE(awaits_masks_);
  for (const QueuedStep& step : queue_) {
    for (const QueuedRow& queued : step.rows) EXPECT_NE(queued.row.lane, lane) << "bound while a step uses it";
  }
  lanes_.at(index_of(lane)) = {.history = mix_all(start_history(sampling, prompt), output),
                               .stop_tokens = sampling.stop_tokens};
}

void FakeBackend::launch(Step step, const StepSize& /*agreed*/) {
  EXPECT_FALSE(awaits_masks_);
  EXPECT_LT(steps_in_flight(), kMaxStepsInFlight);
  EXPECT_TRUE(std::ranges::is_sorted(step, {}, &Row::phase)) << "decoding rows come first";
  check_ownership(step);
  QueuedStep& queued = queue_.emplace_back(QueuedStep{.copies = std::exchange(copies_, {})});
  std::set<Lane> lanes;
  int tokens = 0;
  for (const Row& row : step) {
    EXPECT_TRUE(lanes.insert(row.lane).second) << "a lane has one row";
    check_limits(row);
    tokens += row.token_count();
    awaits_masks_ |= row.constrained;
    queued.rows.push_back({row, copy(row.tokens), copy(row.scored), copy(row.kv_pages), copy(row.chunk_pages),
                           copy(row.read_state), copy(row.write_state)});
    for (const Snapshot& snapshot : row.snapshots) {
      queued.rows.back().snapshots.emplace(snapshot.position, copy(snapshot.state));
    }
  }
  EXPECT_LE(tokens, options_.max_num_batched_tokens);
}

void FakeBackend::check_limits(const Row& row) const {
  EXPECT_GT(row.token_count(), 0);
  EXPECT_TRUE(row.phase == Phase::kPrefill ? row.drafts == 0 : row.draws && row.tokens.empty());
  EXPECT_LE(std::ssize(row.snapshots), row.phase == Phase::kPrefill ? kMaxRowSnapshots : 0);
  EXPECT_TRUE(row.draws || (row.proposes == 0 && !row.constrained));
  EXPECT_LE(std::max(row.drafts, row.proposes), options_.max_drafts);
  const int end = row.position + row.token_count() + (row.proposes > 0 ? kFakeReach : 0);
  EXPECT_LE(end, capacity_.max_model_len);
  EXPECT_LE(end, std::ssize(row.kv_pages) * capacity_.layout.page_tokens);
  if (const auto& chunks = capacity_.layout.chunks) {
    EXPECT_LE(row.token_count(), chunks->room_at(row.position)) << "a row lies within one chunk";
    EXPECT_LE(chunks->pages_for(row.position, end - row.position), std::ssize(row.chunk_pages));
  }
}

void FakeBackend::constrain(const std::function<void(std::span<uint32_t>)>& fill) {
  EXPECT_TRUE(std::exchange(awaits_masks_, false));
  ++constrained_steps_;
  const auto words_of = [](const Row& row) { return row.constrained ? (1 + row.drafts) * kMaskWords : 0; };
  std::vector<uint32_t> masks;
  for (const QueuedRow& queued : queue_.back().rows) masks.resize(masks.size() + words_of(queued.row));
  fill(masks);
  auto next = masks.begin();
  for (QueuedRow& queued : queue_.back().rows) {
    queued.masks.assign(next, next + words_of(queued.row));
    next += words_of(queued.row);
  }
}

void FakeBackend::copy_pages(std::span<const PageCopy> copies) {
  EXPECT_FALSE(awaits_masks_);
  copies_.append_range(copies);
}

void FakeBackend::apply(std::span<const PageCopy> copies) {
  for (const auto& [from, to] : copies) pages_.at(index_of(to)) = pages_.at(index_of(from));
}

std::span<std::byte> FakeBackend::settled_bytes(Page page) {
  EXPECT_EQ(steps_in_flight(), 0) << "the engine touches pages only between steps";
  apply(std::exchange(copies_, {}));
  return std::as_writable_bytes(std::span(pages_.at(index_of(page))));
}

void FakeBackend::read_page(Page page, std::span<std::byte> bytes) {
  std::ranges::copy(settled_bytes(page).first(bytes.size()), bytes.begin());
}

void FakeBackend::write_page(Page page, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, settled_bytes(page).begin());
}

// The rows of a step run side by side, so none may touch a page that another writes.
void FakeBackend::check_ownership(Step step) const {
  std::map<Page, Lane> writers;
  for (const Row& row : step) {
    for (const Page page : written_by(row)) EXPECT_TRUE(writers.emplace(page, row.lane).second) << "written twice";
  }
  for (const Row& row : step) {
    for (const auto pages : {row.kv_pages, row.chunk_pages, row.read_state}) {
      for (const Page page : pages) {
        EXPECT_TRUE(!writers.contains(page) || writers.at(page) == row.lane) << "read while another row writes it";
        EXPECT_LT(index_of(page), capacity_.pages);
      }
    }
  }
}

std::vector<Page> FakeBackend::written_by(const Row& row) const {
  std::vector<Page> written = copy(row.write_state);
  const auto add = [&](std::span<const Page> pages) { written.append_range(pages); };
  const CacheLayout& layout = capacity_.layout;
  add(row.kv_pages.subspan(row.position / layout.page_tokens));
  if (layout.chunks) add(row.chunk_pages.subspan(layout.chunks->offset_of(row.position) / layout.chunks->page_tokens));
  for (const Snapshot& snapshot : row.snapshots) add(snapshot.state);
  return written;
}

StepResult FakeBackend::collect() {
  EXPECT_TRUE(!awaits_masks_ || steps_in_flight() > 1) << "the step waits for its masks for ever";
  if (before_collect) before_collect();
  StepResult result{.distinct_experts = std::ssize(queue_.at(0).rows)};
  apply(queue_.front().copies);
  for (const QueuedRow& queued : queue_.front().rows) run(queued, result);
  queue_.pop_front();
  return result;
}

void FakeBackend::run(const QueuedRow& queued, StepResult& result) {
  const Row& row = queued.row;
  LaneState& lane = lanes_.at(index_of(row.lane));
  if (row.phase == Phase::kDecode && lane.stopped) return result.runs.push_back({});
  for (size_t block = 0; block < queued.write_state.size(); ++block) {
    pages_.at(index_of(queued.write_state[block]))[0] =
        queued.read_state.empty() ? 0 : pages_.at(index_of(queued.read_state.at(block)))[0];
  }
  if (row.phase == Phase::kPrefill) {
    const uint64_t context = prefill(queued, result);
    if (row.draws) draw_run(queued, context, {}, result.runs.emplace_back(), result);
    return;
  }
  EXPECT_LE(lane.position, row.position);
  if (const auto& chunks = capacity_.layout.chunks) {
    EXPECT_EQ(lane.position / chunks->tokens, row.position / chunks->tokens);
  }
  const Drafts drafts = choose_drafts(lane.last_drawn, lane.position, row.guess, lane.proposal, row.drafts);
  Run& run = result.runs.emplace_back(
      Run{.verified = drafts.count, .guessed = row.guess.holds(lane.last_drawn, lane.position)});
  for (int draft = 1; draft <= drafts.count; ++draft) kv(queued, lane.position + draft) = kLeftover;
  draw_run(queued, advance(queued, lane.position++, lane.last_drawn), drafts, run, result);
}

// Returns the context after the row.
uint64_t FakeBackend::prefill(const QueuedRow& queued, StepResult& result) {
  const Row& row = queued.row;
  LaneState& lane = lanes_.at(index_of(row.lane));
  if (lane.position > 0 && lane.position == row.position) {
    EXPECT_EQ(queued.tokens.front(), lane.last_drawn) << "the row before was told what follows it";
  }
  lane.position = row.position;
  lane.last_drawn = row.following;
  std::vector<uint64_t> contexts;
  contexts.reserve(queued.tokens.size());
  for (size_t index = 0; index < queued.tokens.size(); ++index) {
    contexts.push_back(advance(queued, lane.position, queued.tokens[index]));
    tell_drafter(queued, lane.position++, index + 1 < queued.tokens.size() ? queued.tokens[index + 1] : row.following);
    if (!queued.snapshots.contains(lane.position)) continue;
    for (size_t block = 0; block < queued.write_state.size(); ++block) {
      pages_.at(index_of(queued.snapshots.at(lane.position).at(block))) =
          pages_.at(index_of(queued.write_state[block]));
    }
  }
  for (size_t index = 0; index < queued.scored.size(); ++index) {
    result.scored.push_back(
        score(contexts.at(row.first_scored + index), queued.scored[index], row.top_scored_logprobs));
  }
  return contexts.back();
}

void FakeBackend::draw_run(const QueuedRow& queued, uint64_t context, const Drafts& drafts, Run& run,
                           StepResult& result) {
  const Row& row = queued.row;
  LaneState& lane = lanes_.at(index_of(row.lane));
  for (;;) {
    const auto mask = row.constrained ? std::span(queued.masks).subspan(run.count * kMaskWords) : kNoMask;
    const ScoredToken& drawn = result.drawn.emplace_back(draw(context, lane.history, row.top_logprobs, mask));
    lane.last_drawn = drawn.token;
    tell_drafter(queued, lane.position - 1, drawn.token);
    lane.stopped = !drawn.finite || std::ranges::contains(lane.stop_tokens, drawn.token);
    const int place = run.count++;
    if (lane.stopped || place == drafts.count || drafts.tokens[place] != drawn.token) break;
    context = advance(queued, lane.position++, drawn.token);
  }
  if (row.proposes > 0) {
    for (int ahead = 0; ahead < kFakeReach; ++ahead) kv(queued, lane.position + ahead) = kLeftover;
  }
  run.proposal = lane.proposal = propose(mix(context, lane.last_drawn), lane.history, row.proposes);
}

uint64_t& FakeBackend::kv(const QueuedRow& queued, int position) {
  const int page_tokens = capacity_.layout.page_tokens;
  return pages_.at(index_of(queued.kv_pages.at(position / page_tokens)))[position % page_tokens];
}

void FakeBackend::tell_drafter(const QueuedRow& queued, int position, Token following) {
  uint64_t& entry = kv(queued, position);
  entry = static_cast<uint32_t>(entry) | static_cast<uint64_t>(following) << kFollowingShift;
}

// Returns the hash of the tokens up to `position`, if the KV pages, the chunk pages and every state page agree on it.
uint64_t FakeBackend::advance(const QueuedRow& queued, int position, Token token) {
  ++tokens_run_;
  kv(queued, position) = token;
  uint64_t context = 0;
  const std::optional<ChunkLayout>& chunks = capacity_.layout.chunks;
  for (int at = 0; at <= position; ++at) {
    const uint32_t cached_token = kv(queued, at);
    const bool was_foreseen = at == 0 || kv(queued, at - 1) >> kFollowingShift == cached_token;
    context = was_foreseen ? mix(context, cached_token) : kOverflow;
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
