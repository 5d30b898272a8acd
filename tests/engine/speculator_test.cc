// The draft policy on simulated devices, with a simulated clock.
#include "engine/speculator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "core/portable.h"

namespace headrace {
namespace {

constexpr int kPromptLength = 500;

// The time of a step with room for `planned` tokens, of which `live` are there.
struct Machine {
  std::string name;
  std::function<double(int planned, int live)> step;
};

// Each token brings experts of its own until all are in use, and steps of more than eight take slower kernels.
const Machine kSparse{"sparse", [](int planned, int live) {
                        return 0.6 + 12.8 * (1 - std::pow(31.0 / 32, live)) + 0.015 * planned + (planned > 8 ? 0.7 : 0);
                      }};
const Machine kDense{"dense", [](int /*planned*/, int live) { return std::max(0.9 + 0.1 * live, 0.25 * live); }};
const Machine kComputeBound{"compute-bound", [](int planned, int /*live*/) { return 1.0 * planned; }};

// Copies runs of its own past. At each token a run ends with the chance `breaks`, and a random token comes in between.
std::vector<Token> write_text(int length, double breaks, int seed) {
  std::mt19937 random(seed);
  std::vector<Token> text;
  for (size_t source = 0; std::ssize(text) < kPromptLength + length;) {
    const bool is_prompt = std::ssize(text) < kPromptLength;
    const bool copies = !is_prompt && !std::bernoulli_distribution(breaks)(random);
    text.push_back(copies ? text[source++] : static_cast<Token>(random() % 1000));
    if (!copies) source = random() % text.size();
  }
  return text;
}

constexpr double kFreeWriting = 0.5;
constexpr double kCopying = 0.01;

struct Workload {
  int streams = 1;
  int length = 2000;
  double breaks = kFreeWriting;
  std::function<double(int position)> drafter_skill = [](int /*position*/) { return 0; };
};

class Simulation {
 public:
  Simulation(const Machine& machine, const Workload& workload, const Speculation& speculation)
      : machine_(machine),
        workload_(workload),
        speculates_(speculation.max_drafts > 0),
        scheduler_({.lanes = workload.streams,
                    .step_tokens = 8192,
                    .pages = workload.streams,
                    .layout = {.page_tokens = 1 << 16},
                    .max_model_len = 1 << 16}),
        speculator_(speculation,
                    [this] { return Speculator::Time(std::chrono::nanoseconds(std::llround(1e6 * time_))); }) {
    for (int stream = 0; stream < workload.streams; ++stream) {
      const auto& text = lanes_.emplace_back(LaneState{write_text(workload.length, workload.breaks, stream)}).text;
      scheduler_.add(SequenceId(stream),
                     {.prompt = {text.begin(), text.begin() + kPromptLength}, .max_tokens = workload.length});
    }
    while (!scheduler_.idle()) {
      while (scheduler_.steps_in_flight() < Backend::kMaxStepsInFlight && launch()) continue;
      land();
    }
  }

  double time() const { return time_; }
  const std::vector<int>& verified() const { return verified_; }  // In each step.
  float largest_min_confidence() const { return largest_min_confidence_; }

 private:
  struct LaneState {
    std::vector<Token> text;
    int position = 0;
    Drafts proposal;
  };

  bool launch() {
    Plan plan = scheduler_.plan();
    if (plan.rows.empty()) return false;
    if (speculates_) {
      scheduler_.add_drafts(plan, speculator_.wish(plan, scheduler_));
      speculator_.launched(plan);
    }
    plans_.push_back(plan);
    return true;
  }

  void land() {
    const Plan& plan = plans_.front();
    StepResult result;
    int planned = 0;
    int passes = 0;
    int& verified = verified_.emplace_back();
    for (size_t index = 0; index < plan.rows.size(); ++index) {
      const Row& row = plan.rows[index];
      if (row.draws) verified += run(row, lanes_[static_cast<size_t>(plan.sequences[index])], result);
      planned += 1 + row.drafts;
      passes = std::max(passes, row.proposes);
      largest_min_confidence_ = std::max(largest_min_confidence_, row.min_confidence);
    }
    const int rows = static_cast<int>(plan.rows.size());
    const double jitter = 0.95 + 0.1 * random_unit(1, verified_.size());
    const double growth = 1 + lanes_[0].position / 4000.0;
    time_ += jitter * growth * (machine_.step(planned, rows + verified) + 0.08 * passes * machine_.step(rows, rows));
    const std::vector<RowResult> landed = scheduler_.land(result);
    if (speculates_) speculator_.landed(landed);
    plans_.pop_front();
  }

  int run(const Row& row, LaneState& lane, StepResult& result) const {
    if (row.phase == Phase::kPrefill) lane.position = kPromptLength - 1;
    const Token anchor = lane.text[lane.position];
    const Drafts drafts = choose_drafts(anchor, lane.position, row.guess, lane.proposal, row.drafts);
    Run& run =
        result.runs.emplace_back(Run{.verified = drafts.count, .guessed = row.guess.holds(anchor, lane.position)});
    do {
      result.drawn.push_back({.token = lane.text.at(++lane.position)});
      ++run.count;
    } while (run.count <= drafts.count && drafts.tokens[run.count - 1] == lane.text[lane.position]);

    run.proposal.count = row.proposes;
    for (int place = 0; place < row.proposes; ++place) {
      const int at = std::min<int>(lane.position + 1 + place, lane.text.size() - 1);
      const bool right = random_unit(random_bits(index_of(row.lane), place), at) < workload_.drafter_skill(at);
      run.proposal.tokens[place] = lane.text[at] + (right ? 0 : 1);
    }
    lane.proposal = run.proposal;
    return run.verified;
  }

  Machine machine_;
  Workload workload_;
  bool speculates_;
  Scheduler scheduler_;
  Speculator speculator_;
  std::vector<LaneState> lanes_;
  std::deque<Plan> plans_;
  double time_ = 0;
  std::vector<int> verified_;
  float largest_min_confidence_ = 0;
};

constexpr Speculation kGuesses{.max_drafts = kMaxDrafts};
constexpr Speculation kDrafter{.max_drafts = kMaxDrafts, .min_match = 4, .max_proposed = 3};

double speedup(const Machine& machine, const Workload& workload, const Speculation& speculation) {
  return Simulation(machine, workload, {}).time() / Simulation(machine, workload, speculation).time();
}

Speculation fixed(Speculation speculation) {
  speculation.adaptive = false;
  return speculation;
}

TEST(Speculator, CostsLittleWhereDraftsDoNotPay) {
  for (const Machine& machine : {kSparse, kDense, kComputeBound}) {
    for (const int streams : {1, 3, 8, 64}) {
      for (const Speculation& speculation : {kGuesses, kDrafter}) {
        EXPECT_GT(speedup(machine, {.streams = streams}, speculation), 0.97) << machine.name << " " << streams;
      }
    }
  }
  EXPECT_GT(speedup(kComputeBound, {.streams = 8, .breaks = kCopying}, kGuesses), 0.97);
  EXPECT_LT(speedup(kSparse, {}, fixed(kDrafter)), 0.5) << "the simulated drafts are too cheap";
}

TEST(Speculator, ComesCloseToDraftingAlwaysWhereThatPays) {
  const Workload copying{.breaks = kCopying};
  const Workload skilled{.drafter_skill = [](int /*position*/) { return 0.9; }};
  for (const Machine& machine : {kSparse, kDense}) {
    EXPECT_GT(speedup(machine, copying, kGuesses), std::max(1.7, 0.93 * speedup(machine, copying, fixed(kGuesses))));
    EXPECT_GT(speedup(machine, skilled, kDrafter), std::max(1.3, 0.93 * speedup(machine, skilled, fixed(kDrafter))));
  }
  EXPECT_GT(speedup(kSparse, {.streams = 64, .breaks = kCopying}, kGuesses), 3);
}

TEST(Speculator, GuessesTakeOverFromADrafterOnALongMatch) {
  const Workload workload{.breaks = kCopying, .drafter_skill = [](int /*position*/) { return 0.6; }};
  Speculation without_guesses = kDrafter;
  without_guesses.min_match = 1 << 20;
  EXPECT_GT(speedup(kDense, workload, kDrafter), 1.5 * speedup(kDense, workload, without_guesses));
}

TEST(Speculator, TriesAUselessDrafterAtOnceAndEverySoOftenAndNoticesWhenItImproves) {
  const Simulation useless(kComputeBound, {}, kDrafter);
  const std::vector<int>& verified = useless.verified();
  EXPECT_GT(verified[1], 0);
  EXPECT_EQ(std::ranges::search_n(verified, 270, 0).size(), 0);
  EXPECT_GT(std::ranges::count(verified, 0), 1900);

  const Workload improving{.length = 4000, .drafter_skill = [](int position) { return position < 1500 ? 0 : 0.9; }};
  EXPECT_GT(speedup(kDense, improving, kDrafter), 1.5);
}

TEST(Speculator, AsksAConfidenceHeadToCutOnlyWhenItAdapts) {
  const Workload workload{.length = 100, .drafter_skill = [](int /*position*/) { return 0.9; }};
  EXPECT_GT(Simulation(kSparse, workload, kDrafter).largest_min_confidence(), 0.3);
  EXPECT_EQ(Simulation(kSparse, workload, fixed(kDrafter)).largest_min_confidence(), 0);
}

// On a GPU the sizes of a sequence's steps choose its rounding.
TEST(Forecast, EarlierSequencesDecideBetweenGuessAndProposalOnlyWhenItAdapts) {
  const auto guesses = [](const Speculation& speculation, bool guesses_were_right) {
    const std::vector<Token> tokens(100, 7);
    Acceptance common;
    for (int trial = 0; trial < 100; ++trial) common.after_match(99).record(guesses_were_right);
    Forecast forecast(speculation, common, 100);
    forecast.read(tokens, 100);
    forecast.launched({.proposes = 3});
    return forecast.of_row({.phase = Phase::kDecode, .position = 99}, tokens).guess.count > 0;
  };
  EXPECT_TRUE(guesses(kDrafter, true));
  EXPECT_FALSE(guesses(kDrafter, false));
  EXPECT_TRUE(guesses(fixed(kDrafter), true));
  EXPECT_TRUE(guesses(fixed(kDrafter), false));
}

TEST(Forecast, ReadsALongPromptInSlicesAndGuessesOnlyWhenItHasCaughtUp) {
  const std::vector<Token> tokens(1000, 7);
  const Row row{.phase = Phase::kDecode, .position = 999};
  Acceptance common;
  Forecast forecast(kGuesses, common, 1000);
  EXPECT_EQ(forecast.read(tokens, 600), 600);
  EXPECT_EQ(forecast.of_row(row, tokens).count, 0);
  EXPECT_EQ(forecast.read(tokens, 600), 400);
  EXPECT_EQ(forecast.of_row(row, tokens).count, kMaxDrafts);
}

}  // namespace
}  // namespace headrace
