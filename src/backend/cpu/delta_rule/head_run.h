#pragma once

#include <cstddef>

#include "backend/cpu/delta_rule/recurrence.h"

namespace headrace::cpu::delta_rule {

using headrace::delta_rule::Row;
using headrace::delta_rule::Slot;

// Takes one head of one row from the slot that it reads to the slot that it writes, touching no other head's bytes.
// The bare operations and the engine's blocks both consist of these.
class HeadRun {
 public:
  // With `may_defer`, a row that Row::defers leaves records in place of its final state. The operation's batch is not
  // looked at, and neither is where its pool lies.
  HeadRun(const Operation& operation, const Row& row, int head, bool may_defer);

  // Goes on until the row's first `tokens` tokens have run.
  void run_until(int tokens);

  // Writes the present state of the head, in the pool's type.
  void write_state(std::byte* out) const;
  // Writes it as the checkpoint of `slot`, whose ring is then empty.
  void write_checkpoint(Slot slot) const;

  // Runs the remaining tokens, and writes what the row's slot is to keep.
  void finish();

 private:
  std::byte* state_in(Slot slot) const;

  const Operation& operation_;
  Row row_;
  int head_;
  int done_ = 0;
  Record* deferred_ = nullptr;  // Where the record of the row's first token goes, if the row defers.
  State state_;
};

}  // namespace headrace::cpu::delta_rule
