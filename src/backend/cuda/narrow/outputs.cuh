// What the product kernel does with a result, which is one token's sums for a pair of the matrix's rows.
//
// An output names the two rows of each pair, loads early whatever it will need, and stores. Its `row` is
// group * kMaxTokens + token.
#pragma once

#include "backend/cuda/narrow/slab.cuh"
#include "backend/cuda/narrow/stream_update.cuh"
#include "backend/cuda/runtime/activation.cuh"

namespace headrace::cuda::narrow {

struct AdjacentRows {
  HEADRACE_PORTABLE static int2 rows(const Matrix& /*matrix*/, int pair) { return {2 * pair, 2 * pair + 1}; }
};

struct NothingToLoad {
  struct Operand {};
  __device__ static Operand load(int /*row*/, int /*pair*/) { return {}; }
};

struct StoreBf16 : AdjacentRows, NothingToLoad {
  PerToken<bf16> out;

  __device__ void store(int row, int pair, float2 result, Operand /*none*/) const {
    reinterpret_cast<uint32_t*>(out[row])[pair] = pack_bf16(result.x, result.y);
  }
};

struct StoreFloat : AdjacentRows, NothingToLoad {
  PerToken<float> out;

  __device__ void store(int row, int pair, float2 result, Operand /*none*/) const {
    reinterpret_cast<float2*>(out[row])[pair] = result;
  }
};

struct StoreGated : NothingToLoad {
  GateActivation activation;
  PerToken<bf16> out;

  HEADRACE_PORTABLE static int2 rows(const Matrix& matrix, int pair) { return {pair, matrix.rows / 2 + pair}; }

  __device__ void store(int row, int pair, float2 result, Operand /*none*/) const {
    out[row][pair] = __float2bfloat16(activate(activation, result.x, result.y));
  }
};

struct AddToStream : AdjacentRows {
  using Operand = StreamPair;
  StreamUpdate update;

  __device__ Operand load(int token, int pair) const { return {update, token, 2 * pair}; }

  __device__ void store(int token, int pair, float2 result, const Operand& operand) const {
    operand.add<kTilePairs>(update, token, 2 * pair, result);
  }
};

}  // namespace headrace::cuda::narrow
