#include "backend/cpu/delta_rule/head_run.h"

#include <algorithm>

namespace headrace::cpu::delta_rule {

HeadRun::HeadRun(const Operation& operation, const Row& row, int head, bool may_defer)
    : operation_(operation), row_(row), head_(head) {
  const int pending = row.pending(head);
  const std::span<const Record> records(pending > 0 ? row.from.rings[head].records : nullptr, pending);
  restore(row.from ? state_in(row.from) : nullptr, operation.pool.type, records, state_);
  if (!may_defer || !row.defers()) return;

  const bool folds = row.folds(pending);
  if (folds) write_checkpoint(row.to);
  deferred_ = row.to.rings[head].records + (folds ? 0 : pending);
}

void HeadRun::run_until(int tokens) {
  alignas(64) Record passing[kRingTokens];
  while (done_ < tokens) {
    const int count = std::min(tokens - done_, kRingTokens);
    const std::span records(deferred_ != nullptr ? deferred_ + done_ : passing, count);
    recur(operation_, head_, row_.first_token + done_, records, state_);
    done_ += count;
  }
}

void HeadRun::write_state(std::byte* out) const { save(state_, operation_.pool.type, out); }

void HeadRun::write_checkpoint(Slot slot) const {
  write_state(state_in(slot));
  if (slot.rings != nullptr) slot.rings[head_].position = static_cast<int32_t>(int64_t{row_.position} + done_);
}

void HeadRun::finish() {
  run_until(row_.token_count);
  if (row_.to && deferred_ == nullptr) write_checkpoint(row_.to);
}

std::byte* HeadRun::state_in(Slot slot) const {
  return slot.state + head_ * operation_.pool.head_stride * bytes_of(operation_.pool.type);
}

}  // namespace headrace::cpu::delta_rule
