// What kernels see of weights, the step and the arena. All pointers are device pointers unless they say otherwise.
#pragma once

#include <cuda_bf16.h>

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "blocks/weights.h"
#include "core/ids.h"
#include "core/portable.h"

namespace headrace::cuda {

using bf16 = __nv_bfloat16;

// The one resident layout, which serves every kernel: `groups` row-major matrices [rows, cols], one after another.
// Weights that are stacked into one matrix each start at a multiple of kScaleBlock, with rows of zeros between them.
struct Matrix {
  WeightFormat format = WeightFormat::kBFloat16;  // kBFloat16 or kFp8Block.
  const void* data = nullptr;
  const float* scales = nullptr;  // [groups][rows / kScaleBlock][ceil(cols / kScaleBlock)], for FP8.
  int groups = 1;
  int rows = 0;  // A multiple of kScaleBlock; the padding is zero.
  int cols = 0;  // A multiple of 64.
};

// down(silu(gate(x)) * up(x)), for each group.
struct Mlp {
  Matrix gate_up;  // The gate's rows are the first half, and the up projection's the second; each half is padded.
  Matrix down;     // Its `cols` is the width.
};

struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxActiveExperts = 16;

// As headrace::Experts describes them.
struct ExpertWeights {
  Matrix router;  // BF16. The shared expert's gate, if there is one, is stacked after the routed experts' rows.
  const float* selection_bias = nullptr;  // Zeros if the block has none.
  int routed = 0;
  int active = 0;
  float scale = 1;
  bool renormalize = true;
  bool softmax = false;  // Or else sigmoid.
  bool has_shared_gate = false;
  Mlp mlps;  // The routed experts and then, if there is one, the shared expert, which every token gets.

  HEADRACE_PORTABLE bool has_shared() const { return mlps.down.groups > routed; }
  HEADRACE_PORTABLE int shared_gate_row() const { return round_up(routed, kScaleBlock); }
  HEADRACE_PORTABLE int picks() const { return active + (has_shared() ? 1 : 0); }
};

// A number of tokens under a graph: the host knows only the size that was captured. Tokens from *live on are dead.
// Their inputs are undefined, their outputs may be anything, and they reach no page and no expert.
struct TokenCount {
  const int* live = nullptr;  // Constant during the step.
  int padded = 0;
};

// The largest step that the memory plan allows.
struct StepLimits {
  int rows = 0;
  int tokens = 0;
  int context = 0;  // A row's position + token_count.
};

struct DeviceRow {
  static constexpr int kNoState = -1;

  int first_token = 0;  // The row's place among the step's tokens. Decoding row i has token i.
  int token_count = 0;  // 0 in a dead row, whose other fields are undefined.
  int position = 0;     // How many tokens the caches hold before this step.
  Lane lane{};
  // Where the row's lists start in Rows::pages.
  int kv_pages = 0;
  int read_state = kNoState;  // Without one, the state is zero and nothing is read.
  int write_state = 0;
};

// The rows of one phase. The arrays are constant during the step.
struct Rows {
  const DeviceRow* rows = nullptr;
  const Page* pages = nullptr;
  int count = 0;  // Dead rows included; only decoding has them.
  // A copy in host memory, valid during the call, for prefill only: graphs replay decoding with other rows.
  const DeviceRow* host_rows = nullptr;
};

struct Arena {
  std::byte* base = nullptr;
  int64_t page_bytes = 0;
  int page_tokens = 0;  // A multiple of 64, and not always a power of two.
  int pages = 0;

  // The one place where a page becomes an address, in 64 bits.
  template <typename T>
  HEADRACE_PORTABLE T* at(Page page, int64_t byte_offset = 0) const {
    return reinterpret_cast<T*>(base + index_of(page) * page_bytes + byte_offset);
  }
};

// A row-major array with one row for each of the step's tokens. Rows start on 16-byte boundaries.
template <typename T>
struct PerToken {
  T* data = nullptr;
  int64_t stride = 0;

  HEADRACE_PORTABLE T* operator[](int token) const { return data + token * stride; }

  template <std::same_as<const T> Const>
  HEADRACE_PORTABLE operator PerToken<Const>() const {
    return {data, stride};
  }
};

}  // namespace headrace::cuda
