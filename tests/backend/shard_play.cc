#include "backend/shard_play.h"

#include <fmt/format.h>

#include "backend/script.h"
#include "backend/thread_ranks.h"
#include "blocks/shard.h"

namespace headrace::testing {
namespace {

constexpr int kLanes = 3;
constexpr int kPassTokens = 20;  // On the CPU steps take several passes, and the groups different numbers of them.
constexpr int kStepTokens = 48;  // On the GPU each group's step fits, and at times the two together do not.
constexpr int kDrawn = 12;

// The second group idles while the first prefills, prefills while it decodes, and decodes on when it has ended.
struct Workload {
  int first_step;
  std::vector<int> prompt_lengths;
};
const std::vector<Workload> kWorkloads = {{0, {30, 1, 9}}, {4, {86, 5}}};

std::vector<Row> next_rows(Rig& rig, Script& script, const Workload& work, int step) {
  std::vector<Row> rows;
  for (int lane = 0; step >= work.first_step && lane < std::ssize(work.prompt_lengths); ++lane) {
    const int length = work.prompt_lengths[lane];
    Attempt attempt = nth_attempt(step - work.first_step + 5 * lane);
    attempt.proposes = lane == 1 ? 1 : kMaxDrafts;
    if (rig[lane].position < length) {
      rows.push_back(script.prefill(lane, length / 2 + 1, attempt.proposes));
    } else if (script.position(lane) < length + kDrawn) {
      rows.insert(rows.begin(), script.decode(lane, attempt));
    }
  }
  return rows;
}

// With two steps in flight.
Outcome play(Device device, const Model& model, const Workload& work, Collectives* collectives, Poison poison) {
  Rig rig(device, model,
          {.max_num_seqs = kLanes,
           .max_num_batched_tokens = device == Device::kCpu ? kPassTokens : kStepTokens,
           .max_drafts = kMaxDrafts,
           .trace_drafts = true,
           .enforce_eager = true,
           .poison = poison,
           .collectives = collectives,
           .ranks_on_host = model.place.layout.ranks()});
  Script script(rig, model);
  for (int lane = 0; lane < std::ssize(work.prompt_lengths); ++lane) script.seat(lane, work.prompt_lengths[lane]);
  for (int step = 0;; ++step) {
    const std::vector<Row> rows = next_rows(rig, script, work, step);
    StepSize agreed = StepSize::of(rows);
    if (collectives != nullptr) {
      for (const StepSize& size : gather_values(*collectives, model.place, Scope::kAll, agreed)) agreed.cover(size);
    }
    if (agreed.tokens == 0 && step > kWorkloads.back().first_step) break;
    rig.submit(rows, agreed);
  }
  rig.drain();
  EXPECT_TRUE(script.was_followed());

  Outcome outcome{.scores = rig.all_scores()};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (const auto& [anchor, proposal] : rig[lane].proposals) {
      for (const TracedDraft& draft : proposal) outcome.drafts.push_back(draft.draw);
    }
  }
  return outcome;
}

// The calls that reach beyond the group.
Trace shared_part(Trace trace) {
  std::erase_if(trace, [](const CollectiveCall& call) { return call.scope == Scope::kGroup; });
  return trace;
}

}  // namespace

std::string describe(const RankLayout& layout) {
  return fmt::format("tp {} x dp {}{}", layout.tensor, layout.data, layout.split_experts ? ", experts split" : "");
}

std::vector<Outcome> play_on_one_cpu(const Model& model) {
  return {play(Device::kCpu, model, kWorkloads[0], nullptr, Poison::kNan),
          play(Device::kCpu, model, kWorkloads[1], nullptr, Poison::kNan)};
}

std::vector<Outcome> play_ranks(Device device, const Model& model, const RankLayout& layout, Poison poison) {
  std::vector<Outcome> outcomes(layout.ranks());
  const std::vector<Trace> traces = run_ranks(layout, [&](RankPlace place, Collectives& collectives) {
    outcomes[place.rank] = play(device, shard(model, place), kWorkloads[place.group()], &collectives, poison);
  });
  std::vector<Outcome> groups;
  for (RankPlace place{layout}; place.rank < layout.ranks(); ++place.rank) {
    if (place.member() == 0) groups.push_back(outcomes[place.rank]);
    EXPECT_TRUE(identical(outcomes[place.rank].scores, groups.back().scores));
    EXPECT_TRUE(identical(outcomes[place.rank].drafts, groups.back().drafts));
    EXPECT_TRUE(traces[place.rank] == traces[place.rank - place.member()]);
    EXPECT_TRUE(shared_part(traces[place.rank]) == shared_part(traces[0]));
  }
  return groups;
}

}  // namespace headrace::testing
