// A neural drafter's drafts depend only on the text, and are the same on every device.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/script.h"
#include "backend/subject.h"

namespace headrace::testing {
namespace {

constexpr int kLanes = 6;
constexpr int kPromptLength = 45;  // Beyond the windows.
constexpr int kEnd = 140;          // Beyond a page and a chunk.

class NeuralDrafts : public Subject {
 protected:
  static Rig make_rig(Device on, const Model& of, std::optional<Poison> poison = Poison::kNan, int tokens = 384) {
    return {on,
            of,
            {.max_num_seqs = kLanes,
             .max_num_batched_tokens = tokens,
             .max_drafts = kMaxDrafts,
             .trace_drafts = true,
             .poison = poison}};
  }

  // The first lanes on the CPU, one token at a time, with a whole proposal after each.
  static std::vector<Sequence> plain_runs(const Model& of, int lanes) {
    Rig rig = make_rig(Device::kCpu, of, std::nullopt);
    Script script(rig, of);
    std::vector<Sequence> sequences;
    for (int lane = 0; lane < lanes; ++lane) {
      script.seat(lane, kPromptLength);
      rig.run({script.prefill(lane, kPromptLength, kMaxDrafts)});
      while (script.position(lane) < kEnd + kMaxDrafts) rig.run({script.decode(lane, {.proposes = kMaxDrafts})});
      sequences.push_back(rig[lane]);
    }
    return sequences;
  }

  // Prompts go in pieces of every size. Rows then verify proposals and guesses by turns, and some propose little or
  // nothing. Two steps are in flight.
  static void run_mixed(Rig& rig, const Model& of, int lanes) {
    Script script(rig, of);
    for (int lane = 0; lane < lanes; ++lane) script.seat(lane, kPromptLength);
    for (int step = 0;; ++step) {
      std::vector<Row> rows;
      for (int lane = 0; lane < lanes; ++lane) {
        if (rig[lane].position < kPromptLength || script.position(lane) >= kEnd) continue;
        const int turn = step + lane;
        Attempt attempt = turn % 2 == 0 ? nth_attempt(turn / 2 + 5 * lane) : Attempt{.drafts = 1 + turn % kMaxDrafts};
        attempt.proposes = turn % 5 == 0 ? turn % 3 : kMaxDrafts;
        rows.push_back(script.decode(lane, attempt));
      }
      for (int lane = 0; lane < lanes; ++lane) {
        const int count = 1 + (step * (lanes + 6) + 9 * lane) % 23;
        if (rig[lane].position < kPromptLength) rows.push_back(script.prefill(lane, count, kMaxDrafts));
      }
      if (rows.empty()) break;
      rig.submit(rows);
    }
    rig.drain();
    EXPECT_TRUE(script.was_followed()) << "in a batch of " << lanes;
  }

  // Of the proposals that `which` has, as `source` drew them. With a `depth`, only that draft of each.
  static std::vector<TracedDraft> drafts_of(const Sequence& source, const Sequence& which,
                                            std::optional<int> depth = {}) {
    std::vector<TracedDraft> drafts;
    for (const auto& [anchor, proposal] : which.proposals) {
      for (int i = 0; i < std::ssize(proposal); ++i) {
        if (i == depth.value_or(i)) drafts.push_back(source.proposals.at(anchor).at(i));
      }
    }
    return drafts;
  }

  static Scores draws_of(const std::vector<TracedDraft>& drafts) {
    Scores draws(drafts.size());
    std::ranges::transform(drafts, draws.begin(), &TracedDraft::draw);
    return draws;
  }

  // A confidence's logit is as sensitive as a token's, and the sigmoid's slope is at most a quarter.
  void expect_same_drafts(const std::string& what, const Sequence& actual, const Sequence& expected) const {
    const std::vector<TracedDraft> drafts = drafts_of(actual, actual);
    const std::vector<TracedDraft> reference = drafts_of(expected, actual);
    ASSERT_FALSE(drafts.empty()) << what;
    expect_agreement(what + ", first drafts", draws_of(drafts_of(actual, actual, 0)),
                     draws_of(drafts_of(expected, actual, 0)));
    expect_agreement(what + ", all drafts", draws_of(drafts), draws_of(reference));
    double error = 0;
    for (size_t i = 0; i < drafts.size(); ++i) error += std::abs(drafts[i].confidence - reference[i].confidence);
    EXPECT_LE(error / static_cast<double>(drafts.size()), device == Device::kCpu ? 0 : tolerance() / 2)
        << what << ", confidence";
  }

 private:
  Scores sample_scores(const Model& of) const override {
    const Sequence sequence = plain_runs(of, 1).front();
    return draws_of(drafts_of(sequence, sequence));
  }
};

TEST_P(NeuralDrafts, AgreeWithTheCpuWhateverTheChunksTheBatchAndTheHistory) {
  const std::vector<Sequence> plain = plain_runs(model, 2);
  Rig rig = make_rig(device, model);
  for (const int lanes : {1, kLanes}) {
    run_mixed(rig, model, lanes);
    if (HasFailure()) return;
    for (int lane = 0; lane < std::min(lanes, 2); ++lane) {
      const std::string what = fmt::format("lane {} of {}", lane, lanes);
      const Scores& scores = rig[lane].scores;
      expect_agreement(what + ", the target", scores,
                       {plain[lane].scores.begin(), plain[lane].scores.begin() + std::ssize(scores)});
      expect_same_drafts(what, rig[lane], plain[lane]);
    }
  }
}

TEST_P(NeuralDrafts, PoisonChangesNoBit) {
  const auto run = [&](Poison poison) {
    Rig rig = make_rig(device, model, poison);
    run_mixed(rig, model, 3);
    Scores all = rig.all_scores();
    for (int lane = 0; lane < 3; ++lane) append(all, draws_of(drafts_of(rig[lane], rig[lane])));
    return all;
  };
  EXPECT_TRUE(identical(run(Poison::kHuge), run(Poison::kZero)));
}

// Back ends then take the logits of the target and of a block in several tiles.
TEST_P(NeuralDrafts, LanesAmongManyAgreeWithThemselvesAmongFew) {
  constexpr int kMany = 40;
  constexpr int kFirstOfFew = kMany - kLanes;
  const auto run = [&](int first_lane) {
    Rig rig(device, model,
            {.max_num_seqs = kMany,
             .max_num_batched_tokens = 384,
             .max_drafts = kMaxDrafts,
             .trace_drafts = true,
             .poison = Poison::kNan});
    Script script(rig, model);
    const Attempt attempt{.kind = Attempt::Kind::kLong, .drafts = kMaxDrafts, .proposes = kMaxDrafts};
    for (int step = 0; step < 6; ++step) {
      std::vector<Row> rows;
      for (int lane = first_lane; lane < kMany; ++lane) {
        if (step == 0) script.seat(lane, 2);
        rows.push_back(step == 0 ? script.prefill(lane, 2, kMaxDrafts) : script.decode(lane, attempt));
      }
      rig.run(rows);
    }
    EXPECT_TRUE(script.was_followed());
    Scores all;
    for (int lane = kFirstOfFew; lane < kMany; ++lane) {
      append(all, rig[lane].scores);
      append(all, draws_of(drafts_of(rig[lane], rig[lane])));
    }
    return all;
  };
  expect_agreement("the last lanes", run(0), run(kFirstOfFew));
}

// The drafters' passes then have more tokens than a step may.
TEST_P(NeuralDrafts, EveryLaneCanProposeInTheSmallestStep) {
  const auto run = [&](int step_tokens) {
    Rig rig = make_rig(device, model, Poison::kNan, step_tokens);
    Script script(rig, model);
    for (int step = 0; step < 8; ++step) {
      std::vector<Row> rows(kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (step == 0) script.seat(lane, 1);
        rows[lane] = step == 0 ? script.prefill(lane, 1, kMaxDrafts) : script.decode(lane, {.proposes = kMaxDrafts});
      }
      rig.run(rows);
    }
    EXPECT_TRUE(script.was_followed());
    Scores all;
    for (int lane = 0; lane < kLanes; ++lane) append(all, draws_of(drafts_of(rig[lane], rig[lane])));
    return all;
  };
  expect_agreement("small steps", run(kMaxDrafts + 1), run(384));
}

TEST_P(NeuralDrafts, TheDrafterDrawsWithTheTargetsCutsAndNoiseAlone) {
  Rig rig = make_rig(device, model);
  for (const float temperature : {0.0F, 3.0F}) {
    const Distribution distribution{.temperature = temperature, .top_k = 5, .penalties = {2, 2, 2}, .seed = 3};
    Sequence& sequence = rig.seat(0, random_tokens(9, 1), {.distribution = distribution, .biased = {{6, 100}}});
    for (int step = 0; step < 6; ++step) {
      Row row = step == 0 ? sequence.prefill() : sequence.decode();
      row.proposes = model.drafter->max_drafts;
      rig.run({row});
    }
    ASSERT_EQ(sequence.proposals.size(), 6);
    for (const auto& [anchor, proposal] : sequence.proposals) {
      for (int i = 0; i < std::ssize(proposal); ++i) {
        const uint64_t stream = noise_stream(distribution.seed, anchor + 1 + i);
        const auto merit = [&](const TokenLogprob& entry) {
          return entry.logprob + temperature * gumbel_noise(stream, entry.token);
        };
        const ScoredToken& draw = proposal[i].draw;
        EXPECT_EQ(draw.token, std::ranges::max(std::span(draw.top, distribution.top_k), {}, merit).token)
            << "draft " << i << " after " << anchor << " at temperature " << temperature;
      }
    }
  }
}

TEST_P(NeuralDrafts, AProposalEndsWhereItsConfidenceFallsBelowTheMinimum) {
  Rig rig = make_rig(device, model);
  const auto propose = [&](float min_confidence) {
    Script script(rig, model);
    script.seat(0, kPromptLength);
    Row row = script.prefill(0, kPromptLength, kMaxDrafts);
    row.min_confidence = min_confidence;
    const StepResult result = rig.run({row});
    EXPECT_EQ(std::ssize(result.traced), result.runs.at(0).proposal.count);
    EXPECT_EQ(rig.run({rig[0].decode(kMaxDrafts)}).runs.at(0).verified, std::ssize(result.traced));
    return result.traced;
  };
  const std::vector<TracedDraft> whole = propose(0);
  ASSERT_EQ(std::ssize(whole), model.drafter->max_drafts);
  const auto* block = std::get_if<BlockDrafter>(&model.drafter->body);
  if (block == nullptr || !block->confidence) {
    EXPECT_EQ(propose(0.99F).size(), whole.size());
    return;
  }
  float product = 1;
  for (size_t kept = 0; kept < whole.size(); product *= whole[kept++].confidence) {
    EXPECT_EQ(propose(product * (1 + whole[kept].confidence) / 2).size(), kept);
  }
}

std::vector<Case> cases(Device device) {
  using enum WeightFormat;
  using enum DrafterKind;
  return {{device, Family::kGated, kBFloat16, kMtp},       {device, Family::kKimiK2, kFp8Block, kLatentMtp},
          {device, Family::kLlama4, kFp8Channel, kEagle},  {device, Family::kKimiK2, kInt4, kLatentEagle},
          {device, Family::kHybrid, kBFloat16, kDflash},   {device, Family::kDense, kBFloat16, kDspark},
          {device, Family::kKimiK3, kMxfp4, kLatentDspark}};
}

using ::testing::ValuesIn;
INSTANTIATE_TEST_SUITE_P(Cpu, NeuralDrafts, ValuesIn(cases(Device::kCpu)), name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, NeuralDrafts, ValuesIn(cases(Device::kCuda)), name_of_case);

}  // namespace
}  // namespace headrace::testing
