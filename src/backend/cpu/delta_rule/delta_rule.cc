#include "backend/cpu/delta_rule/delta_rule.h"

#include <algorithm>
#include <map>

#include "backend/cpu/delta_rule/head_run.h"

namespace headrace::cpu::delta_rule {
namespace {

// Calls `function(index, row, head)` for each head of each live row.
template <typename Function>
void for_each_head(const Operation& operation, ThreadPool& threads, const Function& function) {
  threads.run(operation.batch.rows * operation.heads, [&](int task, int /*thread*/) {
    const int index = task / operation.heads;
    const Row row = operation.batch.row(operation.pool, index);
    if (row.live) function(index, row, task % operation.heads);
  });
}

}  // namespace

void decode(const Operation& operation, const TokenStates& token_states, ThreadPool& threads) {
  for_each_head(operation, threads, [&](int index, const Row& row, int head) {
    HeadRun run(operation, row, head, /*may_defer=*/true);
    for (int token = 0; token < std::min(row.token_count, token_states.tokens); ++token) {
      run.run_until(token + 1);
      if (std::byte* out = token_states.at(operation.pool, operation.heads, index, token, head)) run.write_state(out);
    }
    run.finish();
  });
}

// Chunks trade arithmetic for matrix products, which gains a CPU little, so this too goes token by token.
void prefill(const Operation& operation, const Snapshots& snapshots, ThreadPool& threads) {
  std::multimap<int64_t, Slot> slots_by_end;
  for (int i = 0; i < snapshots.count; ++i) {
    if (const Slot slot = operation.pool.at(snapshots.slots[i])) slots_by_end.emplace(snapshots.ends[i], slot);
  }
  for_each_head(operation, threads, [&](int /*index*/, const Row& row, int head) {
    HeadRun run(operation, row, head, /*may_defer=*/false);
    const auto last = slots_by_end.upper_bound(row.first_token + row.token_count);
    for (auto snapshot = slots_by_end.upper_bound(row.first_token); snapshot != last; ++snapshot) {
      run.run_until(static_cast<int>(snapshot->first) - row.first_token);
      run.write_checkpoint(snapshot->second);
    }
    run.finish();
  });
}

}  // namespace headrace::cpu::delta_rule
