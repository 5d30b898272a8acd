#include "backend/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "backend/cpu/kernels/vector.h"

namespace headrace::cpu {
namespace {

bool allows(Mask mask, Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

// Keys order as their floats do.
uint32_t to_key(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return bits ^ (bits >> 31 ? 0xFFFFFFFF : 0x80000000);
}

float from_key(uint32_t key) { return std::bit_cast<float>(key ^ (key >> 31 ? 0x80000000 : 0xFFFFFFFF)); }

// Going down through the logits of at least `floor`, returns the one at which their weights add up to `target`, or the
// last. A radix selection: each of three passes settles some bits of the answer, and nothing is sorted.
template <typename WeightOf>
float find_cut(std::span<const float> logits, float floor, double target, WeightOf weight_of) {
  constexpr int kDigitBits = 11;
  constexpr int kDigits = 1 << kDigitBits;
  uint64_t prefix = 0;
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::array<double, kDigits> weights{};
    for (size_t i = 0; i < logits.size(); ++i) {
      const uint64_t bits = to_key(logits[i]) >> shift;
      if (bits >> kDigitBits == prefix && logits[i] >= floor) weights[bits % kDigits] += weight_of(i);
    }
    int chosen = 0;
    double above = 0;
    double sum = 0;
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      if (weights[digit] == 0) continue;
      chosen = digit;
      above = std::exchange(sum, sum + weights[digit]);
      if (sum >= target) break;
    }
    target -= above;
    prefix = prefix << kDigitBits | chosen;
  }
  return from_key(static_cast<uint32_t>(prefix));
}

// The least logit that min-p, top-k and top-p keep.
float least_kept(std::span<const float> logits, float largest, const Distribution& distribution, float* weights) {
  float floor = std::nextafter(kRemoved, 0.0F);
  if (distribution.min_p > 0) {
    floor = std::max(floor, largest + distribution.temperature * std::log(distribution.min_p));
  }
  if (distribution.top_k > 0 && distribution.top_k < std::ssize(logits)) {
    floor = find_cut(logits, floor, distribution.top_k, [](size_t /*token*/) { return 1.0; });
  }
  if (distribution.top_p < 1) {
    exponentiate(logits, largest, 1 / distribution.temperature, weights);
    double total = 0;
    for (size_t i = 0; i < logits.size(); ++i) total += logits[i] >= floor ? weights[i] : 0;
    floor = find_cut(logits, floor, distribution.top_p * total, [&](size_t token) { return weights[token]; });
  }
  return floor;
}

// Keeps the most likely tokens in `scored.top`, with their logits in place of logprobs.
void find_top(std::span<const float> logits, ScoredToken& scored) {
  const int count = scored.top_count;
  for (Token token = 0; count > 0 && token < std::ssize(logits); ++token) {
    if (token >= count && logits[token] <= scored.top[count - 1].logprob) continue;
    int place = std::min(token, count - 1);
    for (; place > 0 && logits[token] > scored.top[place - 1].logprob; --place) {
      scored.top[place] = scored.top[place - 1];
    }
    scored.top[place] = {token, logits[token]};
  }
}

}  // namespace

ScoredToken score_token(const LogitRow& row, Token token, int top_logprobs) {
  const std::optional<float> largest = finite_maximum(row.logits);
  if (!largest) return {.token = token, .finite = false};

  const auto log_total = static_cast<float>(std::log(exponentiate(row.logits, *largest, 1, row.weights)));
  const auto logprob_of = [&](float logit) { return logit - *largest - log_total; };
  const float own = row.logits[token];
  ScoredToken scored{
      .token = token,
      .logprob = logprob_of(own),
      .rank = 1 + static_cast<int>(std::ranges::count_if(row.logits, [own](float logit) { return logit > own; })),
      .top_count = std::min(top_logprobs, static_cast<int>(row.logits.size())),
      .finite = true};
  find_top(row.logits, scored);
  for (TokenLogprob& entry : std::span(scored.top, scored.top_count)) entry.logprob = logprob_of(entry.logprob);
  return scored;
}

Sampler::Sampler(Sampling sampling, std::span<const Token> prompt, std::span<const Token> output)
    : sampling_(std::move(sampling)) {
  if (!sampling_.distribution.penalties.any()) return;
  for (const Token token : prompt) history_[token].in_prompt = true;
  for (const Token token : output) ++history_[token].times_in_output;
}

ScoredToken Sampler::draw(const LogitRow& row, int position, Mask mask, std::optional<int> top_logprobs) {
  const bool finite = finite_maximum(row.logits).has_value();
  const Token token = finite ? choose(adjust(row, position, mask), position, row.weights) : 0;
  if (sampling_.distribution.penalties.any()) ++history_[token].times_in_output;
  return top_logprobs ? score_token(row, token, *top_logprobs) : ScoredToken{.token = token, .finite = finite};
}

Token Sampler::draft(const LogitRow& row, int position) const {
  return finite_maximum(row.logits) ? choose(row.logits, position, row.weights) : 0;
}

bool Sampler::stops_at(Token token) const { return std::ranges::contains(sampling_.stop_tokens, token); }

std::span<const float> Sampler::adjust(const LogitRow& row, int position, Mask mask) const {
  const std::span logits(row.adjusted, row.logits.size());
  const int vocabulary_size = static_cast<int>(logits.size());
  std::ranges::copy(row.logits, logits.begin());
  for (const auto& [token, bias] : sampling_.biased) logits[token] += bias;
  for (const auto& [token, seen] : history_) {
    const float penalized = sampling_.distribution.penalties.apply(logits[token], seen.in_prompt, seen.times_in_output);
    logits[token] = std::clamp(penalized, kRemoved / 2, -kRemoved / 2);
  }
  if (!mask.empty()) {
    for (Token token = 0; token < vocabulary_size; ++token)
      logits[token] = allows(mask, token) ? logits[token] : kRemoved;
  }
  if (position < sampling_.suppressed_until && (mask.empty() || allows_unsuppressed(mask, vocabulary_size))) {
    for (const Token token : sampling_.suppressed) logits[token] = kRemoved;
  }
  return logits;
}

bool Sampler::allows_unsuppressed(Mask mask, int vocabulary_size) const {
  for (Token token = 0; token < vocabulary_size; ++token) {
    if (allows(mask, token) && !std::ranges::contains(sampling_.suppressed, token)) return true;
  }
  return false;
}

Token Sampler::choose(std::span<const float> logits, int position, float* weights) const {
  const Distribution& distribution = sampling_.distribution;
  const float largest = finite_maximum(logits).value_or(logits.front());
  auto winner = static_cast<Token>(std::ranges::find(logits, largest) - logits.begin());
  if (distribution.temperature == 0) return winner;

  const float floor = least_kept(logits, largest, distribution, weights);
  const uint64_t stream = noise_stream(distribution.seed, position);
  float best = gumbel_noise(stream, winner);
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < floor) continue;
    const float scaled = (logits[token] - largest) / distribution.temperature;
    if (scaled + noise_ceiling(stream, token) < best) continue;
    if (const float score = scaled + gumbel_noise(stream, token); score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace headrace::cpu
