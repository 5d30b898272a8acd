// What python/headrace/ops_library.py calls through ctypes. Tensors arrive by name, so that Python knows only the
// layouts asserted here, and the library depends on no version of Python.
#include <cstddef>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "delta_rule/pool.h"
#include "headrace/ops.h"
#include "ops/argument.h"

namespace headrace::ops {
namespace {

enum class Function : uint8_t { kDecode, kPrefill, kPrefillWorkspaceBytes, kFlush };

struct Header {
  Stream stream;
  float scale, lower_bound;
  Function function;
  bool has_scale, has_lower_bound, use_qk_l2norm, beta_is_logit, disable_state_update;
  int16_t tensor_count;  // This many NamedTensors follow.
};

struct NamedTensor {
  char name[32];
  Tensor tensor;
};

static_assert(sizeof(Header) == 24 && sizeof(NamedTensor) == 136);

// Python fills new rings on their device, as neutral_ring() is filled.
static_assert(offsetof(delta_rule::Ring, records) == 32 * sizeof(float) && offsetof(delta_rule::Record, decay) == 0 &&
              sizeof(delta_rule::Record) == 384 * sizeof(float));

struct Call {
  Tokens tokens;
  States states;
  TokenStates token_states;
  Snapshots snapshots;
  Tensor workspace;

  Tensor& operator[](std::string_view name) {
    const std::pair<std::string_view, Tensor*> fields[] = {
        {"q", &tokens.q},
        {"k", &tokens.k},
        {"v", &tokens.v},
        {"a", &tokens.a},
        {"b", &tokens.b},
        {"A_log", &tokens.A_log},
        {"dt_bias", &tokens.dt_bias},
        {"cu_seqlens", &tokens.cu_seqlens},
        {"output", &tokens.output},
        {"initial_state", &states.initial_state},
        {"initial_state_indices", &states.initial_state_indices},
        {"output_state_indices", &states.output_state_indices},
        {"has_initial_state", &states.has_initial_state},
        {"ring", &states.ring},
        {"positions", &states.positions},
        {"intermediate_states_buffer", &token_states.intermediate_states_buffer},
        {"ssm_state_indices", &token_states.ssm_state_indices},
        {"snapshot_ends", &snapshots.snapshot_ends},
        {"snapshot_indices", &snapshots.snapshot_indices},
        {"workspace", &workspace}};
    for (const auto& [field, tensor] : fields) {
      if (field == name) return *tensor;
    }
    refuse(name, "is not an argument");
  }
};

int64_t run(const Header& header) {
  Call call{.tokens = {.use_qk_l2norm = header.use_qk_l2norm, .beta_is_logit = header.beta_is_logit},
            .states = {.disable_state_update = header.disable_state_update}};
  if (header.has_scale) call.tokens.scale = header.scale;
  if (header.has_lower_bound) call.tokens.lower_bound = header.lower_bound;
  for (const auto& named : std::span(reinterpret_cast<const NamedTensor*>(&header + 1), header.tensor_count)) {
    call[named.name] = named.tensor;
  }
  switch (header.function) {
    case Function::kDecode:
      decode(call.tokens, call.states, call.token_states, header.stream);
      break;
    case Function::kPrefill:
      prefill(call.tokens, call.states, call.workspace, call.snapshots, header.stream);
      break;
    case Function::kPrefillWorkspaceBytes:
      return prefill_workspace_bytes(call.tokens, call.states, call.snapshots);
    case Function::kFlush:
      flush(call.states, header.stream);
      break;
  }
  return 0;
}

thread_local std::string last_error;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns the function's result; or -1 for an invalid argument and -2 for any other error, with a message.
int64_t headrace_python_call(const void* header) {
  try {
    return run(*static_cast<const Header*>(header));
  } catch (const std::exception& error) {
    last_error = error.what();
    return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? -1 : -2;
  }
}

const char* headrace_python_error() { return last_error.c_str(); }

int64_t headrace_python_ring_bytes(int64_t value_heads) { return ring_bytes(value_heads); }
}
#pragma GCC visibility pop

}  // namespace headrace::ops
