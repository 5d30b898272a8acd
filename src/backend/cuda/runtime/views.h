// What kernels see of weights, the step and the arena. All pointers are device pointers unless they say otherwise.
#pragma once

#include <cuda_bf16.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "blocks/weights.h"
#include "core/ids.h"
#include "core/portable.h"

namespace headrace::cuda {

using bf16 = __nv_bfloat16;

// The one resident layout, which serves every kernel: `groups` row-major matrices [rows, cols], one after another.
// Weights that are stacked into one matrix each start at a multiple of kScaleBlock, with rows of zeros between them.
struct Matrix {
  WeightFormat format = WeightFormat::kBFloat16;  // Any but kFloat32.
  const void* data = nullptr;                     // The 4-bit formats have the even column in a byte's low half.
  // kFp8Block: [groups][rows / kScaleBlock][ceil(cols / kScaleBlock)]. kFp8Channel: [groups][rows].
  const float* scales = nullptr;
  // [groups][rows][cols / 32], BF16 for kInt4 and E8M0 for kMxfp4. In the padding, their bytes are zero.
  const void* group_scales = nullptr;
  int groups = 1;
  int rows = 0;  // A multiple of kScaleBlock; the padding is zero.
  int cols = 0;  // A multiple of 64, and of 128 in the 4-bit formats.
};

// SwiGLU is silu(gate) * up. SiTU is b tanh(gate / b) * sigmoid(gate) * c tanh(up / c), with b = beta and c =
// linear_beta.
struct GateActivation {
  float beta = 0;  // Both are 0 for SwiGLU.
  float linear_beta = 0;

  HEADRACE_PORTABLE bool is_situ() const { return beta != 0; }
};

// down(activation(gate(x), up(x))), for each group.
struct Mlp {
  Matrix gate_up;  // The gate's rows are the first half, and the up projection's the second; each half is padded.
  Matrix down;     // Its `cols` is the width.
  GateActivation activation;
};

struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxActiveExperts = 16;
inline constexpr int kMaxExpertGroups = 32;

// The routed experts read down(x), and their weighted sum m adds up(norm(m)) to the stream.
struct ExpertLatent {
  Matrix down;
  Norm norm;
  Matrix up;  // Its `cols` is the latent's width.
};

// As headrace::Experts describes them.
struct ExpertWeights {
  static constexpr int kAbsent = -1;

  Matrix router;  // BF16. The shared expert's gate, if there is one, is stacked after the routed experts' rows.
  const float* selection_bias = nullptr;  // Zeros if the block has none.
  int routed = 0;                         // Absent ones included.
  int active = 0;
  // Only experts of the `active_groups` equal runs whose two best sum highest are picked. Not with a softmax.
  int groups = 1;
  int active_groups = 1;
  float scale = 1;
  bool renormalize = true;
  bool softmax = false;       // Or else sigmoid.
  bool ranks_logits = false;  // Picks the largest logits, without a bias, where their sigmoids may round to a tie.
  bool scales_input = false;  // A routed pick's weight multiplies the expert's input instead of its output.
  bool has_shared_gate = false;
  // Each routed expert's place in `mlps`, or kAbsent, in which case its picks add nothing. Null if all are held.
  const int* map = nullptr;
  int absent = 0;  // How many are.
  Mlp mlps;        // The routed experts that are held and then, if has_shared(), the shared expert.
  // The shared expert, where its width, format or input keeps it out of `mlps`. It reads x, never the latent.
  std::optional<Mlp> separate_shared;
  std::optional<ExpertLatent> latent;

  HEADRACE_PORTABLE int held() const { return routed - absent; }
  HEADRACE_PORTABLE bool has_shared() const { return mlps.down.groups > held(); }  // As the last group of `mlps`.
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
  int context = 0;            // A row's position + token_count.
  int decode_row_tokens = 1;  // The most tokens in a decoding row.
};

struct DeviceRow {
  static constexpr int kNoState = -1;

  int first_token = 0;  // The row's place among the step's tokens.
  int token_count = 0;  // 0 in a dead row, whose other fields are undefined.
  int position = 0;     // How many tokens the caches hold before this step.
  Lane lane{};
  // Where the row's lists start in Rows::pages.
  int kv_pages = 0;
  int read_state = kNoState;  // Without one, the state is zero and nothing is read.
  int write_state = 0;
  int chunk_pages = 0;
  int chunk_position = 0;  // How many tokens of the row's chunk those pages hold before this step.
  int first_snapshot = 0;  // Of a prefill row, in Rows::snapshots.
  int snapshot_count = 0;
};

struct DeviceSnapshot {
  int position = 0;  // As in headrace::Snapshot.
  int state = 0;     // Where its slot starts in Rows::pages.
};

// The rows of one phase. The arrays are constant during a pass over the blocks.
struct Rows {
  const DeviceRow* rows = nullptr;
  const Page* pages = nullptr;
  int count = 0;  // Dead rows included; only decoding has them.
  // A copy in host memory, valid during the call, for prefill only: graphs replay decoding with other rows.
  const DeviceRow* host_rows = nullptr;

  int max_row_tokens = 1;  // For decoding: no row has more tokens, and no token lies at or beyond `tokens`.
  int tokens = 0;
  const DeviceSnapshot* snapshots = nullptr;  // For prefill, and likewise in host memory.
  const DeviceSnapshot* host_snapshots = nullptr;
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

  // Each token's values from this one on.
  PerToken from(int channel) const { return {data == nullptr ? nullptr : data + channel, stride}; }

  template <std::same_as<const T> Const>
  HEADRACE_PORTABLE operator PerToken<Const>() const {
    return {data, stride};
  }
};

}  // namespace headrace::cuda
