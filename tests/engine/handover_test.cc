// Exports and imports between two pipelines over the fake back end. Rig::finish() compares every reply with its
// baseline, and finds any page that is still held.
#include <gtest/gtest.h>

#include <list>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "engine/pipeline_rig.h"
#include "engine/random_workload.h"

namespace headrace {
namespace {

// Stands for the router and the transfers.
class Servers {
 public:
  Servers(const Pool& prefill_pool, const Pool& decode_pool, std::optional<Script> script = {})
      : prefill(prefill_pool, script), decode(decode_pool, script) {}

  void add(Generation generation) {
    Generation first_leg = generation;
    first_leg.max_tokens = 1;
    first_leg.on_export = [this, generation](const Handover& exported) mutable {
      generation.on_import = [this, exported](const Handover& imported) { start_import(exported, imported); };
      leases_.emplace(decode.add(generation), exported.id);
    };
    prefill.add(first_leg);
  }

  // Of the oldest import, if there is any. An export that has closed makes it fail.
  void move_page() {
    if (imports_.empty()) return;
    Import& import = imports_.front();
    bool is_sound = true;
    if (!import.pages.empty()) {
      const auto [from, to] = import.pages.back();
      import.pages.pop_back();
      std::vector<std::byte> bytes(prefill.backend().capacity().layout.page_bytes);
      is_sound = prefill.access_page(import.from, from, bytes) && decode.access_page(import.to, to, bytes);
    }
    if (is_sound && !import.pages.empty()) return;
    decode.close(import.to, is_sound);
    imports_.pop_front();
  }

  // Those of the requests that have started, or else all.
  void end_leases(bool all) {
    std::erase_if(leases_, [&](const auto& lease) {
      const Progress reply = decode.reply(lease.first);
      if (!all && reply.tokens.empty() && !reply.finish && !decode.idle()) return false;
      prefill.close(lease.second, true);
      return true;
    });
  }

  void cancel_last_import() {
    if (!imports_.empty()) decode.cancel(imports_.back().to.sequence);
  }

  void step() {
    prefill.step_if_possible();
    decode.step_if_possible();
    move_page();
    end_leases(false);
  }

  void finish() {
    for (int steps = 0; !prefill.idle() || !decode.idle(); ++steps) {
      ASSERT_LT(steps, 20'000) << "no progress";
      step();
    }
    end_leases(true);
    prefill.finish();
    decode.finish();
  }

  Rig prefill, decode;

 private:
  struct Import {
    HandoverId from, to;
    std::vector<std::pair<Page, Page>> pages;
  };

  void start_import(const Handover& from, const Handover& to) {
    EXPECT_EQ(from.position, to.position);
    Import& import = imports_.emplace_back(Import{from.id, to.id});
    for (const auto kind : {&Handover::state, &Handover::chunk, &Handover::kv}) {
      ASSERT_EQ((from.*kind).size(), (to.*kind).size());
      for (size_t index = kind == &Handover::kv ? to.known_kv_pages : 0; index < (to.*kind).size(); ++index) {
        import.pages.emplace_back((from.*kind)[index], (to.*kind)[index]);
      }
    }
  }

  std::map<SequenceId, HandoverId> leases_;  // By the decode side's sequences.
  std::list<Import> imports_;
};

TEST(Handover, TheDecodeSideRunsOnePromptTokenAtAnyLength) {
  const Pool hybrid{.step_tokens = 7};
  const Pool cached{.caching = CachePolicy{.spacing = 2}};
  const Pool chunked{.state_pages = 0, .chunks = ChunkLayout{.tokens = 14, .page_tokens = 3}};
  for (const Pool& pool : {hybrid, cached, chunked}) {
    for (int length = 2; length < 45; ++length) {
      Servers servers(pool, pool);
      servers.add(make_generation(length, 3));
      servers.finish();
      EXPECT_EQ(servers.prefill.backend().tokens_run(), length);
      EXPECT_EQ(servers.decode.backend().tokens_run(), 3);
      EXPECT_EQ(servers.decode.stats().imported_tokens, length - 1);
      EXPECT_EQ(servers.decode.stats().cache_hits, 0);
    }
  }
}

TEST(Handover, RandomConversationsWithFailuresEqualTheirBaselines) {
  EngineStats totals;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomWorkload random(seed);
    const Pool decode_pool = random.pool();
    Pool prefill_pool = decode_pool;
    prefill_pool.pages += random.between(0, 20);
    prefill_pool.step_tokens = random.between(1, 60);
    if (random.one_in(4)) prefill_pool.caching.reset();
    Servers servers(prefill_pool, decode_pool, seed % 3 == 0 ? std::nullopt : std::optional(Script{.seed = seed}));
    const int longest = std::min(servers.decode.backend().capacity().max_model_len, 60);
    for (int count = 0; count < 24 && longest > 2; ++count) {
      Generation generation = random.generation(longest);
      generation.prompt_logprobs.reset();
      if (generation.prompt.size() > 1 && generation.max_tokens > 0) servers.add(generation);
      for (int steps = random.one_in(2) ? 0 : random.between(1, 40); steps > 0; --steps) servers.step();
      if (random.one_in(8)) servers.cancel_last_import();
      if (random.one_in(8)) servers.end_leases(true);
    }
    servers.finish();
    totals.imported_tokens += servers.decode.stats().imported_tokens;
    totals.cache_hits += servers.decode.stats().cache_hits;
    totals.preemptions += servers.decode.stats().preemptions;
  }
  EXPECT_GT(totals.imported_tokens, 50'000) << "the workloads are too gentle";
  EXPECT_GT(totals.cache_hits, 10'000);
  EXPECT_GT(totals.preemptions, 100);
}

}  // namespace
}  // namespace headrace
