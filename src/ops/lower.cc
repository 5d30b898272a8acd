#include "ops/lower.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ops/argument.h"
#include "ops/ring.h"

namespace headrace::ops {
namespace {

using delta_rule::kAlignment;
using delta_rule::kHeadSize;

// These keep the kernels' counts within an int, and their grids within CUDA's limits.
constexpr int64_t kMaxTokens = 1 << 21;
constexpr int64_t kMaxRows = 65535;
constexpr int64_t kMaxHeads = 512;

constexpr int kWorkspaceAlignment = 256;

// The CPU loads vectors from any address.
int vector_alignment(int device) { return device == kCpu ? 1 : kAlignment; }

delta_rule::Type kernel_type(Type type) {
  if (type == Type::kFloat32) return delta_rule::Type::kFloat32;
  return type == Type::kBFloat16 ? delta_rule::Type::kBFloat16 : delta_rule::Type::kFloat16;
}

delta_rule::Indices lower_indices(const Argument& indices, std::initializer_list<Extent> shape, int device) {
  if (!indices) return {};
  indices.beside_pool(device).of_type({Type::kInt32, Type::kInt64}).of_shape(shape).contiguous_from(0);
  return {indices->data, indices->type == Type::kInt64};
}

// Only on the CPU: reading the GPU's memory would wait for it, so its kernels clamp what they find.
void check_ascending(const Argument& argument, delta_rule::Indices offsets, int64_t tokens) {
  if (argument->device != kCpu) return;
  for (int64_t i = 0; i < argument->shape[0]; ++i) {
    if (offsets[i] < (i == 0 ? 0 : offsets[i - 1]) || offsets[i] > tokens) {
      argument.refuse(fmt::format("must ascend within 0 to {}, got {} at index {}", tokens, offsets[i], i));
    }
  }
}

// On the GPU, the least that it can be.
int64_t longest_row(const delta_rule::Batch& batch, int device) {
  if (batch.rows == 0) return 0;
  if (!batch.starts) return batch.tokens / batch.rows;
  int64_t longest = 0;
  if (device != kCpu) return longest;
  for (int row = 0; row < batch.rows; ++row) longest = std::max(longest, batch.starts[row + 1] - batch.starts[row]);
  return longest;
}

// ---- Tokens --------------------------------------------------------------------------------------------------------

// The kernels see [B, T] as one dimension. `like` is q.
template <typename Void = const void>
delta_rule::TokenArray<Void> lower_array(const Argument& array, std::initializer_list<Extent> shape,
                                         const Tensor& like) {
  array.beside_pool(like.device).of_type({like.type}).of_shape(shape).contiguous_from(2).without_overlap();
  if (array->rank == 4) array.aligned(vector_alignment(like.device), 2);
  const int64_t rows = array->shape[0];
  const int64_t length = array->shape[1];
  if (rows * length <= 1) return {array->data, array.size_from(2)};
  const int64_t stride = array->strides[length > 1 ? 1 : 0];
  if (rows > 1 && array->strides[0] != length * stride) {
    array.refuse(fmt::format("its tokens must be evenly spaced, got strides {} and {} for {} x {} tokens",
                             array->strides[0], stride, rows, length));
  }
  return {array->data, stride};
}

void lower_bias(const Argument& bias, int heads, int device, delta_rule::Decay& decay) {
  bias.beside_pool(device).of_type({Type::kFloat32, Type::kBFloat16});
  if (decay.per_channel && bias->rank == 2) {
    bias.of_shape({heads, kHeadSize});
  } else {
    bias.of_shape({decay.per_channel ? heads * kHeadSize : heads});
  }
  decay.bias = bias.contiguous_from(0)->data;
  decay.bias_type = kernel_type(bias->type);
}

delta_rule::Decay lower_decay(const Tokens& tokens, int heads) {
  const Tensor& q = tokens.q;
  const Argument a("a", tokens.a);
  delta_rule::Decay decay{.per_channel = a->rank == 4};
  decay.input = decay.per_channel ? lower_array(a, {q.shape[0], q.shape[1], heads, kHeadSize}, q)
                                  : lower_array(a, {q.shape[0], q.shape[1], heads}, q);
  const Argument log_rate("A_log", tokens.A_log);
  const Argument bias("dt_bias", tokens.dt_bias);
  if (!log_rate) {
    if (bias || tokens.lower_bound) log_rate.refuse("is required with dt_bias or lower_bound");
    return decay;
  }
  log_rate.beside_pool(q.device).of_type({Type::kFloat32}).of_shape({heads}).contiguous_from(0);
  decay.log_rate = static_cast<const float*>(log_rate->data);
  if (bias) lower_bias(bias, heads, q.device, decay);
  if (tokens.lower_bound) {
    decay.lower_bound = *tokens.lower_bound;
    if (!std::isfinite(decay.lower_bound) || decay.lower_bound >= 0) {
      refuse("lower_bound", fmt::format("must be negative and finite, got {}", decay.lower_bound));
    }
  }
  return decay;
}

// The shape of q, which the others must follow.
void check_queries(const Argument& q, int device) {
  q.beside_pool(device).of_shape({{0, kMaxRows}, {0, kMaxTokens}, {1, kMaxHeads}, kHeadSize});
  if (device == kCpu) {
    q.of_type({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
  } else {
    q.of_type({Type::kBFloat16, Type::kFloat16});
  }
  const int64_t tokens = q->shape[0] * q->shape[1];
  if (tokens > kMaxTokens) q.refuse(fmt::format("has {} tokens, and a call takes at most {}", tokens, kMaxTokens));
}

delta_rule::Batch lower_rows(const Tokens& tokens) {
  const Tensor& q = tokens.q;
  delta_rule::Batch batch{.rows = static_cast<int>(q.shape[0]), .tokens = static_cast<int>(q.shape[0] * q.shape[1])};
  if (const Argument starts("cu_seqlens", tokens.cu_seqlens); starts) {
    if (batch.rows != 1) starts.refuse(fmt::format("needs the rows packed as B = 1, but q has B = {}", batch.rows));
    batch.starts = lower_indices(starts, {{1, kMaxRows + 1}}, q.device);
    batch.rows = static_cast<int>(starts->shape[0] - 1);
    check_ascending(starts, batch.starts, batch.tokens);
  }
  return batch;
}

// All but the pool and the slots.
delta_rule::Operation lower_tokens(const Tokens& tokens, int device) {
  const Argument q("q", tokens.q);
  check_queries(q, device);
  const auto [rows, length, key_heads] = std::array{q->shape[0], q->shape[1], q->shape[2]};
  const Argument v("v", tokens.v);
  const auto value = lower_array(v, {rows, length, {1, kMaxHeads}, kHeadSize}, tokens.q);
  const int heads = static_cast<int>(v->shape[2]);
  if (heads % key_heads != 0) v.refuse(fmt::format("its {} heads are not a multiple of q's {}", heads, key_heads));
  const float scale = tokens.scale.value_or(1 / std::sqrt(float{kHeadSize}));
  if (!std::isfinite(scale)) refuse("scale", fmt::format("must be finite, got {}", scale));
  return {.heads = heads,
          .key_heads = static_cast<int>(key_heads),
          .type = kernel_type(q->type),
          .query = lower_array(q, {rows, length, key_heads, kHeadSize}, tokens.q),
          .key = lower_array({"k", tokens.k}, {rows, length, key_heads, kHeadSize}, tokens.q),
          .value = value,
          .beta = lower_array({"b", tokens.b}, {rows, length, heads}, tokens.q),
          .decay = lower_decay(tokens, heads),
          .beta_is_logit = tokens.beta_is_logit,
          .normalize = tokens.use_qk_l2norm,
          .scale = scale,
          .out = lower_array<void>({"output", tokens.output}, {rows, length, heads, kHeadSize}, tokens.q),
          .batch = lower_rows(tokens)};
}

// ---- States --------------------------------------------------------------------------------------------------------

int pool_device(const States& states) {
  const Argument pool("initial_state", states.initial_state);
  if (pool->device < kCpu) pool.refuse(fmt::format("there is no device {}", pool->device));
  return pool.beside_pool(pool->device)->device;
}

delta_rule::Pool lower_pool(const States& states, Extent slots, Extent heads) {
  const Argument pool("initial_state", states.initial_state);
  pool.of_type({Type::kFloat32, Type::kBFloat16}).of_shape({slots, heads, kHeadSize, kHeadSize});
  pool.contiguous_from(2).without_overlap().aligned(vector_alignment(pool->device), 2);
  delta_rule::Pool lowered{.states = pool->data,
                           .type = kernel_type(pool->type),
                           .slots = pool->shape[0],
                           .slot_stride = pool->strides[0],
                           .head_stride = pool->strides[1]};
  const Argument ring("ring", states.ring);
  const Argument positions("positions", states.positions);
  if (ring && !positions) positions.refuse("is required with a ring");
  if (positions) {
    ring.beside_pool(pool->device).of_type({Type::kUInt8});
    ring.of_shape({at_least(lowered.slots), at_least(ring_bytes(pool->shape[1]))});
    lowered.rings = ring.contiguous_from(1).without_overlap().aligned(kAlignment, 1)->data;
    lowered.ring_slot_bytes = ring->strides[0];
  }
  return lowered;
}

void lower_slots(const States& states, delta_rule::Batch& batch) {
  const int device = states.initial_state.device;
  batch.read = lower_indices({"initial_state_indices", states.initial_state_indices}, {batch.rows}, device);
  batch.write = lower_indices({"output_state_indices", states.output_state_indices}, {batch.rows}, device);
  batch.positions = lower_indices({"positions", states.positions}, {batch.rows}, device);
  batch.read_only = states.disable_state_update;
  if (const Argument flags("has_initial_state", states.has_initial_state); flags) {
    flags.beside_pool(device).of_type({Type::kBool}).of_shape({batch.rows}).contiguous_from(0);
    batch.has_state = static_cast<const uint8_t*>(flags->data);
  }
}

// Without indices, each row takes the slot of its own number.
Extent slots_for(const delta_rule::Batch& batch) { return at_least(batch.read ? 0 : batch.rows); }

delta_rule::Operation lower_operation(const Tokens& tokens, const States& states) {
  delta_rule::Operation operation = lower_tokens(tokens, pool_device(states));
  lower_slots(states, operation.batch);
  operation.pool = lower_pool(states, slots_for(operation.batch), operation.heads);
  return operation;
}

// Only on the CPU, like check_ascending().
void check_rings(const delta_rule::Operation& operation, int device) {
  if (device == kCpu && operation.pool.rings != nullptr) check_positions(operation);
}

// Likewise. A snapshot that goes to no slot is padding, and may end anywhere.
void check_within_rows(const Argument& ends, const delta_rule::Snapshots& snapshots,
                       const delta_rule::Operation& operation) {
  if (ends->device != kCpu) return;
  const delta_rule::Batch& batch = operation.batch;
  const int64_t first = batch.starts ? batch.starts[0] : 0;
  const int64_t last = batch.starts ? batch.starts[batch.rows] : batch.tokens;
  for (int i = 0; i < snapshots.count; ++i) {
    const int64_t end = snapshots.ends[i];
    if (operation.pool.at(snapshots.slots[i]) && (end <= first || end > last)) {
      ends.refuse(
          fmt::format("must follow a row's token, within {} to {}, got {} at index {}", first + 1, last, end, i));
    }
  }
}

delta_rule::Snapshots lower_snapshots(const Snapshots& snapshots, const delta_rule::Operation& operation, int device) {
  const Argument ends("snapshot_ends", snapshots.snapshot_ends);
  const Argument slots("snapshot_indices", snapshots.snapshot_indices);
  if (!ends && !slots) return {};
  delta_rule::Snapshots lowered{.ends = lower_indices(ends.beside_pool(device), {{0, kMaxRows}}, device)};
  lowered.count = static_cast<int>(ends->shape[0]);
  lowered.slots = lower_indices(slots.beside_pool(device), {lowered.count}, device);
  check_ascending(ends, lowered.ends, operation.batch.tokens);
  check_within_rows(ends, lowered, operation);
  return lowered;
}

}  // namespace

Decode lower_decode(const Tokens& tokens, const States& states, const TokenStates& token_states) {
  Decode decode{lower_operation(tokens, states)};
  delta_rule::Batch& batch = decode.operation.batch;
  const int device = states.initial_state.device;
  const int64_t longest = longest_row(batch, device);
  if (batch.positions && longest > delta_rule::kRingTokens) {
    refuse("q", fmt::format("a ring holds {} tokens of a row, got {}", delta_rule::kRingTokens, longest));
  }

  const Argument buffer("intermediate_states_buffer", token_states.intermediate_states_buffer);
  if (const Argument slots("ssm_state_indices", token_states.ssm_state_indices); slots) {
    if (buffer) slots.refuse("excludes intermediate_states_buffer");
    if (batch.positions) slots.refuse("excludes a ring");
    if (batch.read_only) slots.refuse("writes to the pool, so disable_state_update must be false");
    decode.token_states.slots = lower_indices(slots, {batch.rows, {longest, kMaxTokens}}, device);
    decode.token_states.tokens = static_cast<int>(slots->shape[1]);
    batch.read_only = !batch.write;
  } else if (buffer) {
    buffer.beside_pool(device).of_type({states.initial_state.type});
    buffer.of_shape({at_least(batch.rows), {longest, kMaxTokens}, decode.operation.heads, kHeadSize, kHeadSize});
    buffer.contiguous_from(0).aligned(vector_alignment(device));
    decode.token_states = {static_cast<int>(buffer->shape[1]), buffer->data, buffer.size_from(1)};
  }
  check_rings(decode.operation, device);
  return decode;
}

Decode lower_flush(const States& states) {
  const Argument positions("positions", states.positions);
  positions.beside_pool(pool_device(states)).of_shape({{0, kMaxRows}});
  if (states.disable_state_update) refuse("disable_state_update", "a flush must write");
  delta_rule::Operation operation{.batch = {.rows = static_cast<int>(positions->shape[0])}};
  lower_slots(states, operation.batch);
  operation.pool = lower_pool(states, slots_for(operation.batch), {1, kMaxHeads});
  operation.heads = operation.key_heads = static_cast<int>(states.initial_state.shape[1]);
  check_rings(operation, states.initial_state.device);
  return {operation};
}

Prefill lower_prefill(const Tokens& tokens, const States& states, const Snapshots& snapshots) {
  Prefill prefill{lower_operation(tokens, states)};
  const int device = states.initial_state.device;
  prefill.snapshots = lower_snapshots(snapshots, prefill.operation, device);
  check_rings(prefill.operation, device);
  return prefill;
}

void* lower_workspace(const Tensor& workspace, int64_t bytes, int device) {
  const Argument argument("workspace", workspace);
  argument.beside_pool(device).of_type({Type::kUInt8}).of_shape({at_least(bytes)});
  return argument.contiguous_from(0).aligned(kWorkspaceAlignment)->data;
}

}  // namespace headrace::ops
