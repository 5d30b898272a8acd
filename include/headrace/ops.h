// The gated delta rule over a pool of states that the caller owns, on the CPU or a Hopper GPU. For each head and token:
//
//   S = S diag(exp g);   u = beta (v - S k);   S += u k^T;   o = S q
//
// B x T tokens, H key heads, HV value heads, K = V = 128. A call copies nothing and allocates nothing on the GPU, and
// does not wait for it, so it can be captured in a graph. docs/ops.md has the whole contract.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

struct CUstream_st;

#pragma GCC visibility push(default)

namespace headrace::ops {

using Stream = CUstream_st*;  // A cudaStream_t of the tensors' device. The CPU ignores it.

// Thrown before anything is written. what() is the argument's name, a colon, and what is wrong with it.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

enum class Type : uint8_t { kAbsent, kFloat32, kBFloat16, kFloat16, kInt32, kInt64, kUInt8, kBool };

inline constexpr int kCpu = -1;
inline constexpr int kMaxRank = 5;

// A view of the caller's memory. The default one is an absent argument.
struct Tensor {
  void* data = nullptr;
  Type type = Type::kAbsent;
  int32_t device = kCpu;  // Or a CUDA ordinal.
  int32_t rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // In elements.
};

Tensor contiguous(void* data, Type type, std::initializer_list<int64_t> shape, int device = kCpu);

// q, k, v, a, b and output share one type: BF16 or FP16, or on the CPU also fp32. Each is dense within a token.
struct Tokens {
  Tensor q, k;        // [B, T, H, K]
  Tensor v;           // [B, T, HV, V]
  Tensor a;           // The decay's input: [B, T, HV, K] for KDA, [B, T, HV] for Gated DeltaNet.
  Tensor b;           // [B, T, HV]
  Tensor A_log;       // NOLINT(readability-identifier-naming): [HV] fp32. Without it, `a` is g itself.
  Tensor dt_bias;     // Optional: one fp32 or BF16 value for each of a token's `a`.
  Tensor cu_seqlens;  // Optional, with B = 1: [rows + 1], where each row's tokens start. Otherwise there are B rows.
  Tensor output;      // [B, T, HV, V]

  // g = -exp(A_log) softplus(a + dt_bias), or lower_bound sigmoid(exp(A_log) (a + dt_bias)).
  std::optional<float> lower_bound;
  std::optional<float> scale;  // Of q; K^-1/2 by default.
  bool use_qk_l2norm = true;
  bool beta_is_logit = true;  // beta = sigmoid(b), or else b.
};

// Indices are int32 or int64. A slot that is negative or past the pool skips the row if read, and the write if written.
struct States {
  Tensor initial_state;          // The pool: [slots, HV, V, K], fp32 or BF16, with any slot and head strides.
  Tensor initial_state_indices;  // [rows]; by default the row's own number.
  Tensor output_state_indices;   // [rows]; by default the slot that is read.
  Tensor has_initial_state;      // Optional: [rows] bool. Where it is false the row starts from zero.

  // With a ring, a slot holds a checkpoint and records of later tokens. A row continues from its position, which may
  // lie anywhere within the tokens of the slot's last decode(): the tokens after it are rolled back.
  Tensor ring;       // Optional: [slots, ring_bytes(HV)] uint8. Each slot's starts as new_ring(HV).
  Tensor positions;  // With a ring: [rows].

  bool disable_state_update = false;
};

// Where decode() also stores the state after each token: one of these, or neither.
struct TokenStates {
  Tensor intermediate_states_buffer;  // [rows or more, T or more, HV, V, K], contiguous, of the pool's type.
  Tensor ssm_state_indices;           // [rows, T] slots. The slot that is read is then not updated.
};

// Where prefill() also stores the state after chosen tokens.
struct Snapshots {
  Tensor snapshot_ends;     // [n], ascending: the state after token end - 1 of the B x T...
  Tensor snapshot_indices;  // [n]: ...goes to this slot, which no row reads or writes.
};

// Token by token, for a few tokens a row: with a ring, at most 8.
void decode(const Tokens& tokens, const States& states, const TokenStates& token_states = {}, Stream stream = nullptr);

// In chunks, for many tokens a row. `workspace` is [prefill_workspace_bytes() or more] uint8, and absent on the CPU.
void prefill(const Tokens& tokens, const States& states, const Tensor& workspace, const Snapshots& snapshots = {},
             Stream stream = nullptr);
int64_t prefill_workspace_bytes(const Tokens& tokens, const States& states, const Snapshots& snapshots = {});

// Writes each row's state at its position as the checkpoint, which the caller can then read.
void flush(const States& states, Stream stream = nullptr);
int64_t ring_bytes(int64_t value_heads);

// The bytes to copy into a slot's ring, at first and whenever the caller stores a state in the slot. The slot's next
// row then starts from that state, at any position.
std::vector<std::byte> new_ring(int64_t value_heads);

}  // namespace headrace::ops

#pragma GCC visibility pop
