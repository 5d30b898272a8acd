#include "engine/speculator.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

namespace headrace {
namespace {

// Drafts must pay for themselves with a margin. A probe takes them to be cheaper than they were, and insists on one,
// until one has been verified. No estimate thus stays too gloomy for want of being tested.
constexpr double kMarkup = 1.15;
constexpr double kProbeMarkup = 0.5;
constexpr int kStepsBetweenProbes = 256;

// Experience loses half of its weight in about 200 steps.
constexpr int kStepsBetweenFades = 16;
constexpr float kFade = 0.95F;

// A long prompt is indexed in slices. This many tokens take about a millisecond, while the device runs the step before.
constexpr int kTokensReadPerStep = 2048;

// However dear a step is, a draft that is more likely than this is left for the next step's plan to judge.
constexpr double kMaxMinConfidence = 0.5;

int count_decoding(const Plan& plan) {
  return static_cast<int>(std::ranges::count(plan.rows, Phase::kDecode, &Row::phase));
}

}  // namespace

Speculator::Speculator(const Speculation& speculation, std::function<Time()> now)
    : speculation_(speculation), now_(std::move(now)) {}

std::vector<DraftWish> Speculator::wish(const Plan& plan, const Scheduler& scheduler) {
  read_tokens(plan, scheduler);
  std::vector<DraftWish> wishes(plan.rows.size());
  const int rows = count_decoding(plan);
  if (speculation_.adaptive && rows == std::ssize(plan.rows) && costs_.needs_plain_step(rows)) return wishes;
  const int proposes = wish_proposals(plan, wishes);
  if (rows > 0) wish_drafts(plan, scheduler, {.rows = rows, .passes = passes(proposes)}, wishes);
  return wishes;
}

// Every row keeps up with its output. The budget for prompts grows with the step, and is nothing while the device
// waits.
void Speculator::read_tokens(const Plan& plan, const Scheduler& scheduler) {
  int budget = kTokensReadPerStep;
  for (const Row& row : plan.rows) budget += row.token_count();
  if (in_flight_.empty() && count_decoding(plan) == 0) budget = 0;
  for (const SequenceId id : plan.sequences) {
    const std::span<const Token> tokens = scheduler.tokens(id);
    Forecast& forecast =
        forecasts_.try_emplace(id, speculation_, acceptance_, static_cast<int>(tokens.size())).first->second;
    budget -= forecast.read(tokens, std::max(budget, Guess::kMaxTokens));
  }
}

// All rows propose alike: as many drafts as would be best if every step did the same. Returns that number.
int Speculator::wish_proposals(const Plan& plan, std::span<DraftWish> wishes) {
  if (speculation_.max_proposed == 0) return 0;
  int rows = 0;
  std::array<double, kMaxDrafts> accepted = {};
  for (size_t index = 0; index < plan.rows.size(); ++index) {
    if (!plan.rows[index].draws) continue;
    ++rows;
    const Prospect prospect = forecasts_.at(plan.sequences[index]).of_proposal(speculation_.max_proposed);
    for (int place = 0; place < prospect.count; ++place) accepted[place] += prospect.chances[place];
  }
  if (rows == 0) return 0;

  int best = 0;
  double best_speed = probing() ? 0 : 1;
  double tokens = 1;
  for (int proposes = 1; proposes <= speculation_.max_proposed; ++proposes) {
    tokens += accepted[proposes - 1] / rows;
    const double speed = tokens / cost({.rows = rows, .drafts = rows * proposes, .passes = passes(proposes)});
    if (speed >= best_speed) std::tie(best, best_speed) = std::pair(proposes, speed);
  }
  if (best == 0) return 0;

  // A draft is worth verifying if it is likely to give more than the rest of the step does in the same time.
  const double price = (cost({.rows = rows, .drafts = rows * best}) - 1) / best;
  for (DraftWish& wish : wishes) {
    wish.proposes = best;
    wish.min_confidence = probing() ? 0 : static_cast<float>(std::min(price * best_speed, kMaxMinConfidence));
  }
  return best;
}

// The drafts of all rows compete, and the step takes as many of the likeliest as make it fastest.
void Speculator::wish_drafts(const Plan& plan, const Scheduler& scheduler, StepShape shape,
                             std::span<DraftWish> wishes) {
  std::vector<std::pair<float, size_t>> drafts;  // A chance and a row.
  for (size_t index = 0; index < plan.rows.size(); ++index) {
    if (plan.rows[index].phase != Phase::kDecode) continue;
    const SequenceId id = plan.sequences[index];
    const Prospect prospect = forecasts_.at(id).of_row(plan.rows[index], scheduler.tokens(id));
    for (int place = 0; place < prospect.count; ++place) drafts.emplace_back(prospect.chances[place], index);
    wishes[index].guess = prospect.guess;
  }
  std::ranges::sort(drafts, std::greater());

  int best = 0;
  double tokens = shape.rows;
  double best_speed = probing() ? 0 : tokens / cost(shape);
  for (const auto& [chance, index] : drafts) {
    tokens += chance;
    ++shape.drafts;
    const double speed = tokens / cost(shape);
    if (speed >= best_speed) std::tie(best, best_speed) = std::pair(shape.drafts, speed);
  }
  for (const auto& [chance, index] : std::span(drafts).first(best)) ++wishes[index].drafts;
}

void Speculator::launched(const Plan& plan) {
  StepShape shape{.rows = count_decoding(plan)};
  for (size_t index = 0; index < plan.rows.size(); ++index) {
    const Row& row = plan.rows[index];
    forecasts_.at(plan.sequences[index]).launched(row);
    shape.drafts += row.drafts;
    shape.passes = std::max(shape.passes, passes(row.proposes));
  }
  if (in_flight_.empty()) started_ = now_();
  in_flight_.push_back(shape.rows == std::ssize(plan.rows) ? std::optional(shape) : std::nullopt);
}

void Speculator::landed(std::span<const RowResult> rows) {
  int verified = 0;
  for (const RowResult& row : rows) {
    forecasts_.at(row.sequence).landed(row.run);
    verified += row.run.verified;
  }
  if (probing() && verified > 0) next_probe_ = steps_ + kStepsBetweenProbes;
  const Time start = std::exchange(started_, now_());
  if (const auto& shape = in_flight_.front(); shape && started_ > start) {
    costs_.record(*shape, verified, std::chrono::duration<double>(started_ - start).count());
  }
  in_flight_.pop_front();

  if (++steps_ % kStepsBetweenFades != 0) return;
  acceptance_.fade(kFade);
  for (auto& [id, forecast] : forecasts_) forecast.fade(kFade);
}

// In plain steps, as the policy reckons it.
double Speculator::cost(const StepShape& shape) const {
  return speculation_.adaptive ? 1 + (probing() ? kProbeMarkup : kMarkup) * costs_.extra(shape) : 1;
}

int Speculator::passes(int proposes) const {
  return speculation_.proposes_in_one_pass ? std::min(proposes, 1) : proposes;
}

}  // namespace headrace
