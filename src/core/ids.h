// The kinds of index that cross the engine. Those that are easy to confuse are distinct types.
#pragma once

#include <cstdint>

namespace headrace {

// An index into the vocabulary. No sentinel is ever a token.
using Token = int32_t;

// The most drafts that one step verifies for a sequence. With the token before them they fill a rollback ring.
inline constexpr int kMaxDrafts = 7;

// One unit of the cache arena. It holds either the KV of a run of tokens or one layer's recurrent state.
enum class Page : int32_t {};

// A running sequence's seat in the back end, below `max_num_seqs`. It holds the sampler's state, the sequence's
// position, its last token and the drafts that follow it.
enum class Lane : int32_t {};

// Names a sequence for its whole life, and is never used again. A later sequence has a larger id.
enum class SequenceId : uint64_t {};

constexpr int32_t index_of(Page page) { return static_cast<int32_t>(page); }
constexpr int32_t index_of(Lane lane) { return static_cast<int32_t>(lane); }

}  // namespace headrace
