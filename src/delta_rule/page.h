// How one delta-rule block keeps a sequence in a page of the arena: as a slot of a pool with rings, and then the
// convolution's window.
#pragma once

#include "delta_rule/pool.h"

namespace headrace::delta_rule {

inline constexpr int kFilterTaps = 4;

// The window is a ring of the convolution's inputs, addressed by position, so that it rolls back as the records do. It
// has room for a deferred call's tokens and for those before them. Only these, kFilterTaps - 1, need to be valid in a
// slot: a row that starts from zero, or that writes another slot than it reads, puts them there.
inline constexpr int kWindowRows = kRingTokens + kFilterTaps - 1;

// Positions from -kWindowRows on. Those before 0 hold zeros.
HEADRACE_PORTABLE constexpr int window_row(int position) { return (position + kWindowRows) % kWindowRows; }

//   fp32 [heads][value][key]  |  Ring [heads]  |  the cache's type [kWindowRows][query | key | value channels]
struct PageLayout {
  int heads = 0;
  int key_heads = 0;

  HEADRACE_PORTABLE constexpr int window_channels() const { return (2 * key_heads + heads) * kHeadSize; }
  HEADRACE_PORTABLE constexpr int64_t rings_offset() const { return int64_t{heads} * kStateValues * sizeof(float); }
  HEADRACE_PORTABLE constexpr int64_t window_offset() const { return rings_offset() + heads * int64_t{sizeof(Ring)}; }

  HEADRACE_PORTABLE constexpr int64_t bytes(int window_value_bytes) const {
    return window_offset() + int64_t{kWindowRows} * window_channels() * window_value_bytes;
  }

  // Of a page that may be null.
  HEADRACE_PORTABLE Slot slot(std::byte* page) const {
    return page == nullptr ? Slot{} : Slot{page, reinterpret_cast<Ring*>(page + rings_offset())};
  }
};

}  // namespace headrace::delta_rule
