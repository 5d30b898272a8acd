// Copies of each token's row, with a lookup, a norm and a change of type on the way.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <type_traits>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// Rows of fp32 or BF16.
template <typename Byte>
struct AnyRows {
  PerToken<Byte> bytes;
  bool is_float = false;

  AnyRows() = default;

  template <typename T>
  AnyRows(PerToken<T> rows)
      : bytes{reinterpret_cast<Byte*>(rows.data), rows.stride * int64_t{sizeof(T)}},
        is_float(std::is_same_v<const T, const float>) {}
};

// to[token] = norm(from[*indices[token]]). Without indices it may work in place.
struct Gather {
  AnyRows<const std::byte> from;
  PerToken<const int> indices;  // Without them, each token takes its own row.
  int width = 0;                // A multiple of 8.
  Norm norm;                    // Skipped if it has no weight.
  AnyRows<std::byte> to;

  // The rows of a BF16 `table` that `tokens` name.
  static Gather lookup(const Matrix& table, const Token* tokens, AnyRows<std::byte> to, Norm norm = {}) {
    return {PerToken<const bf16>{static_cast<const bf16*>(table.data), table.cols}, {tokens, 1}, table.cols, norm, to};
  }
};

inline constexpr int kMaxGathers = 3;

// Runs the gathers side by side. It is a fence (see runtime/launch.cuh), so every pass starts with one.
void gather(std::initializer_list<Gather> gathers, TokenCount tokens, cudaStream_t stream);

}  // namespace headrace::cuda
