// The gated delta rule over a pool of states: the contract that the CPU and the GPU both implement, and that the
// engine's blocks and headrace.ops both call. Each head keeps a state S [value, key] and, for each token:
//
//   S = S diag(exp g);   u = beta (v - S k);   S += u k^T;   o = S q
//
// Everything here is a view, of the memory of the device that runs the operation. The caller has checked shapes, types
// and alignment. The contents of index arrays are never trusted: whatever they hold, nothing outside the views is
// touched. Strides count elements.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace headrace::delta_rule {

inline constexpr int kHeadSize = 128;  // Of keys and values.
inline constexpr int kStateValues = kHeadSize * kHeadSize;

// In bytes: of every state, every ring, and every token's q, k, v, output and per-channel decay.
inline constexpr int kAlignment = 16;

enum class Type : uint8_t { kFloat32, kBFloat16, kFloat16 };

HEADRACE_PORTABLE constexpr int bytes_of(Type type) { return type == Type::kFloat32 ? 4 : 2; }

// ---- Rollback ------------------------------------------------------------------------------------------------------
//
// With a ring, a slot's state is only a checkpoint, and the tokens after it are kept as records. Each row says at which
// `position` it continues, and that is the commit: records from there on are forgotten. The position is at least where
// the slot's last call began, if that call was deferred (see Row::defers), and otherwise where it ended. A ring of zero
// bytes says that the checkpoint stands at position 0.
//
// A position that does not fit is clamped to the ring's records. Memory stays safe, but unless those records change
// nothing, the row's state and outputs are wrong, and the GPU cannot report it.

inline constexpr int kRingTokens = 8;

// S[v][k] = fma(correction[v], key[k], S[v][k] * decay[k]), exactly so in the live step and in every replay. With fp32
// checkpoints the bits therefore do not depend on when one is written. `key` and `correction` may trade a factor.
struct Record {
  float decay[kHeadSize];
  float key[kHeadSize];
  float correction[kHeadSize];
};

// Of one head. A slot's heads are consecutive.
struct alignas(kAlignment) Ring {
  int32_t position;  // How many tokens the checkpoint holds. records[0] is the next.
  uint32_t readers;  // Zero between calls. A GPU counts here the blocks that have read a ring which they will empty.
  int32_t padding[30];
  Record records[kRingTokens];
};

// ---- The pool ------------------------------------------------------------------------------------------------------

// Where a slot's head 0 lies. `state` is null if there is no such slot, and `rings` also if the pool has none.
struct Slot {
  std::byte* state = nullptr;
  Ring* rings = nullptr;

  HEADRACE_PORTABLE explicit operator bool() const { return state != nullptr; }
};

// [slots][heads][value][key], of which the last two are dense.
struct Pool {
  void* states = nullptr;
  Type type = Type::kFloat32;  // Or kBFloat16. Within a call a state is always fp32.
  int64_t slots = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = kStateValues;
  void* rings = nullptr;  // Optional: `heads` Rings for each slot.
  int64_t ring_slot_bytes = 0;

  // An index past the end counts as a negative one.
  HEADRACE_PORTABLE Slot at(int64_t slot) const {
    if (slot < 0 || slot >= slots) return {};
    return {
        static_cast<std::byte*>(states) + slot * slot_stride * bytes_of(type),
        rings == nullptr ? nullptr : reinterpret_cast<Ring*>(static_cast<std::byte*>(rings) + slot * ring_slot_bytes)};
  }
};

// ---- Rows ----------------------------------------------------------------------------------------------------------

// An optional, dense array of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool wide = false;

  HEADRACE_PORTABLE explicit operator bool() const { return data != nullptr; }
  HEADRACE_PORTABLE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// What one row does. Several rows may read one slot, if no row writes it.
struct Row {
  bool live = false;  // Otherwise nothing is read or written, its outputs included.
  int first_token = 0;
  int token_count = 0;  // With none, the state is just brought up to `position` and written.
  int position = 0;     // Matters only with a ring.
  Slot from;            // Without it the state starts at zero.
  Slot to;              // Without it nothing is written.

  // How many records lie between the checkpoint of `from` and the row's first token.
  HEADRACE_PORTABLE int pending(int head) const {
    return from.rings == nullptr ? 0 : pending_after(from.rings[head].position);
  }

  HEADRACE_PORTABLE int pending_after(int32_t checkpoint) const {
    const int64_t count = int64_t{position} - checkpoint;
    return count < 0 ? 0 : (count > kRingTokens ? kRingTokens : static_cast<int>(count));
  }

  // Whether decode() leaves the row's tokens as records. Otherwise it writes the final state, as prefill() always does.
  HEADRACE_PORTABLE bool defers() const { return to.rings != nullptr && token_count > 0 && token_count <= kRingTokens; }

  // Whether a row that defers first writes the state before its tokens as the checkpoint, and so empties the ring.
  // At position 0 that also frees the slot of an earlier sequence's ring.
  HEADRACE_PORTABLE bool folds(int pending) const {
    return position == 0 || from.state != to.state || pending + token_count > kRingTokens;
  }
};

struct Batch {
  int rows = 0;
  int tokens = 0;     // Of all rows, packed one after another.
  Indices starts;     // [rows + 1], ascending. Without it each row has tokens / rows.
  Indices read;       // [rows]. Without it, the row's own number. A row whose slot does not exist is skipped.
  Indices write;      // [rows]. Without it, `read`. The write to a slot that does not exist is skipped.
  Indices positions;  // [rows], needed with a ring.
  const uint8_t* has_state = nullptr;  // [rows], optional. Where it is 0 the row starts from zero.
  bool from_zero = false;              // All rows do.
  bool read_only = false;

  HEADRACE_PORTABLE int clamp_token(int64_t token) const {
    return token < 0 ? 0 : (token > tokens ? tokens : static_cast<int>(token));
  }

  // What the arrays hold for one row. The entries of an absent array are ignored.
  struct Entries {
    int64_t start, end, read, write, position;
    bool has_state;
  };

  HEADRACE_PORTABLE Row row(const Pool& pool, int index) const {
    const auto entry = [](Indices array, int i) { return array ? array[i] : 0; };
    return row(pool, index,
               {entry(starts, index), entry(starts, index + 1), entry(read, index), entry(write, index),
                entry(positions, index), has_state == nullptr || has_state[index] != 0});
  }

  HEADRACE_PORTABLE Row row(const Pool& pool, int index, const Entries& entries) const {
    const int each = tokens / rows;
    const int first = starts ? clamp_token(entries.start) : index * each;
    const int end = starts ? clamp_token(entries.end) : first + each;
    const Slot from = pool.at(read ? entries.read : index);
    const Slot to = write ? pool.at(entries.write) : from;
    if (!from) return {};
    return {.live = true,
            .first_token = first,
            .token_count = end > first ? end - first : 0,
            .position = positions ? static_cast<int>(entries.position) : 0,
            .from = from_zero || !entries.has_state ? Slot{} : from,
            .to = read_only ? Slot{} : to};
  }
};

// ---- Operations ----------------------------------------------------------------------------------------------------

// [tokens][heads][kHeadSize] or [tokens][heads], dense within a token.
template <typename Void>
struct TokenArray {
  Void* data = nullptr;
  int64_t stride = 0;
};

// g = -exp(log_rate) * softplus(input + bias), or lower_bound * sigmoid(exp(log_rate) * (input + bias)).
struct Decay {
  TokenArray<const void> input;
  bool per_channel = true;          // Otherwise one for each head, in `input` and in `bias`.
  const float* log_rate = nullptr;  // [heads]. Without it, `input` is g itself.
  const void* bias = nullptr;       // Optional.
  Type bias_type = Type::kFloat32;
  float lower_bound = 0;  // Negative for the bounded form.
};

struct Operation {
  int heads = 0;
  int key_heads = 0;            // Of q and k. Head j uses key head j / (heads / key_heads).
  Type type = Type::kBFloat16;  // Of every TokenArray. The GPU takes the two 16-bit types, and the CPU fp32 too.
  TokenArray<const void> query, key, value, beta;
  Decay decay;
  bool beta_is_logit = true;
  bool normalize = true;  // q and k become x / sqrt(sum(x^2) + 1e-6).
  float scale = 1;        // Of q, after that.
  TokenArray<void> out;
  Pool pool;
  Batch batch;
};

// For decode(): where the state after each token goes, if anywhere, whether or not the batch is read-only. Only a row's
// first `tokens` are kept.
struct TokenStates {
  int tokens = 0;
  void* buffer = nullptr;  // [rows][tokens][heads][value][key] in the pool's type, dense within a row. Or else:
  int64_t row_stride = 0;
  Indices slots;  // [rows][tokens], of a pool without rings. Those that do not exist are skipped.

  // Of a head, or null.
  HEADRACE_PORTABLE std::byte* at(const Pool& pool, int heads, int row, int token, int head) const {
    if (token >= tokens) return nullptr;
    if (buffer != nullptr) {
      const int64_t offset = row * row_stride + (int64_t{token} * heads + head) * kStateValues;
      return static_cast<std::byte*>(buffer) + offset * bytes_of(pool.type);
    }
    const Slot slot = pool.at(slots[int64_t{row} * tokens + token]);
    return slot ? slot.state + head * pool.head_stride * bytes_of(pool.type) : nullptr;
  }
};

// For prefill(): the state after packed token ends[i] - 1 is also written to slots[i], as a checkpoint with an empty
// ring, whether or not the batch is read-only. No row reads or writes these slots.
struct Snapshots {
  int count = 0;
  Indices ends;  // Ascending.
  Indices slots;
};

// Each device provides, with the GPU's also taking a stream and, for prefill, a workspace:
//
//   void decode(const Operation&, const TokenStates&);   token by token, for a few tokens a row
//   void prefill(const Operation&, const Snapshots&);    for many

}  // namespace headrace::delta_rule
