// The parts of the scheduler and of its sequences that export and import caches.
#include "scheduler/handover.h"

#include <utility>

#include "core/error.h"
#include "scheduler/scheduler.h"

namespace headrace {
namespace {

std::vector<Page> copy_of(std::span<const Page> pages) { return {pages.begin(), pages.end()}; }

int kv_pages_before(const CacheLayout& layout, int position) { return ceil_div(position, layout.page_tokens); }

}  // namespace

int Sequence::pages_to_sit() const {
  const CacheLayout& layout = commons_.seats.layout();
  return static_cast<int>(layout.pages_for(length())) + (exports_ ? layout.state_pages : 0);
}

// Of what the prefix cache has, only full KV pages are of use. The rest gives way to pages that are the sequence's own.
void Sequence::start_import(SequenceId id, Caches& caches, int cached_position) {
  const CacheLayout& layout = commons_.seats.layout();
  const int known_pages = cached_position / layout.page_tokens;
  caches.state.truncate(0);
  caches.chunk.truncate(0);
  caches.kv.truncate(known_pages);
  const bool fits = caches.state.grow_to(layout.state_pages) &&
                    caches.kv.grow_to(kv_pages_before(layout, handover_position())) &&
                    caches.chunk.grow_to(chunk_pages_before(layout, handover_position()));
  invariant(fits, "an import starts only when it fits");
  import_ = {.id = {id, ++seatings_},
             .position = handover_position(),
             .known_kv_pages = known_pages,
             .state = copy_of(caches.state.pages()),
             .kv = copy_of(caches.kv.pages()),
             .chunk = copy_of(caches.chunk.pages())};
}

void Sequence::end_import(bool is_complete) {
  import_.reset();
  imports_ = is_complete;
}

// The state before the prompt's last token is copied if the row starts there, and is otherwise its last snapshot.
void Sequence::add_export(Row& row, RowRecord& record) {
  if (!exports_ || prefilling()) return;
  exports_ = false;
  const int position = handover_position();
  Caches& caches = record.exported.emplace(commons_.seats.arena());
  std::swap(caches.state, exported_state_);
  caches.kv.share(seat_->kv_pages().first(kv_pages_before(commons_.seats.layout(), position)));
  caches.chunk.share(seat_->chunk_pages_before(position));

  const std::span<const Page> state = caches.state.pages();
  if (row.position == position || state.empty()) {
    for (size_t index = 0; index < state.size(); ++index) {
      commons_.seats.arena().queue_copy(row.read_state[index], state[index]);
    }
    return;
  }
  std::vector<Snapshot>& snapshots = record.snapshots;
  if (!snapshots.empty() && snapshots.back().position == position) {
    caches.state = PageList(commons_.seats.arena(), Hold::kInUse, snapshots.back().state);
    return;
  }
  if (std::ssize(snapshots) == kMaxRowSnapshots) {
    snapshots.erase(snapshots.begin() + 1);
    record.checkpoints.erase(record.checkpoints.begin() + 1);
  }
  snapshots.push_back({position, state});
  row.snapshots = snapshots;
}

void Scheduler::keep_export(const Entry& entry, Caches caches) {
  const SequenceId id = entry.rank.id;
  handovers_.push_back({.id = {.sequence = id},
                        .position = entry.sequence.handover_position(),
                        .state = copy_of(caches.state.pages()),
                        .kv = copy_of(caches.kv.pages()),
                        .chunk = copy_of(caches.chunk.pages())});
  exports_.emplace(id, std::move(caches));
}

bool Scheduler::is_open(HandoverId id) const {
  if (id.is_export()) return exports_.contains(id.sequence);
  const auto found = entries_.find(id.sequence);
  if (found == entries_.end()) return false;
  const std::optional<Handover>& import = found->second.sequence.import();
  return import && import->id == id;
}

// An import that is not complete has spoilt its pages, so the sequence starts over like any other.
void Scheduler::close(HandoverId id, bool is_complete) {
  if (!is_open(id)) return;
  if (id.is_export()) {
    exports_.erase(id.sequence);
    return audit_if_idle();
  }
  Entry& entry = entries_.at(id.sequence);
  entry.sequence.end_import(is_complete);
  if (is_complete) return;
  entry.sequence.leave_seat(false);
  waiting_.insert(seated_.extract(entry.rank));
}

}  // namespace headrace
