// The one matrix kernel for few tokens.
//
// A block computes 16 rows for all tokens, and its warps divide the columns into chunks. The weights are the long side
// of the tensor-core tile and go from memory straight to registers, before the block waits for its input, so memory
// stays busy across the boundary between kernels. A dot product does not care about the order of its terms: each thread
// takes consecutive weights and the matching activations, and the matrix needs no special layout.
#include <algorithm>

#include "backend/cuda/narrow/decoder.cuh"
#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/narrow/stream_update.cuh"

namespace headrace::cuda::narrow {
namespace {

constexpr int kRowPairs = 8;      // A thread holds two rows, and so does each result.
constexpr int kTileTokens = 8;    // Of one tensor-core tile.
constexpr int kPieces = 4;        // Of each row, for each thread.
constexpr int kChunkBytes = 256;  // Of each row, for each warp: 4 lanes x 4 pieces x 16 bytes.
constexpr int kMinWarps = 4;      // One thread for each result.
constexpr int kMaxWarps = 28;     // Leaves 72 registers a thread.

// One warp's chunk of the block's rows.
template <WeightFormat kFormat>
class Chunk {
  using Format = Decoder<kFormat>;
  static constexpr int kPieceStride = 4 * Format::kPieceValues;

 public:
  static constexpr int kColumns = kPieces * kPieceStride;

  // `rows` count from the start of the whole stack.
  __device__ void load(const Matrix& matrix, int2 rows, int first_column) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = r == 0 ? rows.x : rows.y;
      const int64_t first = int64_t{row} * matrix.cols + first_column;
      const uint4* source = static_cast<const uint4*>(matrix.data) + first / Format::kPieceValues + threadIdx.x % 4;
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        const bool exists = first_column + p * kPieceStride < matrix.cols;
        pieces_[r][p] = exists ? load_once(source + 4 * p) : uint4{};
        if (p % 2 == 0)
          scales_[r][p / 2] = exists ? Format::load_scale(matrix, row, first_column + p * kPieceStride) : 0;
      }
    }
  }

  // The product with the tokens of one tile: this thread's two rows, for tokens 2 * (lane % 4) and the next.
  // `input` is the chunk's part of token lane / 4, of which `columns` values are to be read.
  __device__ float4 multiply(const bf16* input, int columns) const {
    float halves[2][4] = {};
    // The first round touches every sector of the input, so only that round waits for L2.
#pragma unroll
    for (int round = 0; round < Format::kPieceValues / 8; ++round) {
      uint4 values[kPieces];
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        const bf16* source = input + p * kPieceStride + threadIdx.x % 4 * Format::kPieceValues + 8 * round;
        values[p] = p * kPieceStride < columns ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        accumulate(halves[p / 2], p, 2 * round, values[p].x, values[p].y);
        accumulate(halves[p / 2], p, 2 * round + 1, values[p].z, values[p].w);
      }
    }
    const auto scaled = [&](int r, int i) {
      return halves[0][i] * (scales_[r][0] * Format::kWideningFactor) +
             halves[1][i] * (scales_[r][1] * Format::kWideningFactor);
    };
    return {scaled(0, 0), scaled(1, 2), scaled(0, 1), scaled(1, 3)};
  }

 private:
  // Volatile, so that it stays ahead of the wait.
  __device__ static uint4 load_once(const uint4* source) {
    uint4 piece;
    asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "l"(source));
    return piece;
  }

  __device__ void accumulate(float (&sums)[4], int piece, int quad, uint32_t first_pair, uint32_t second_pair) const {
    const uint2 upper = Format::widen(pieces_[0][piece], quad);
    const uint2 lower = Format::widen(pieces_[1][piece], quad);
    mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, first_pair, second_pair);
  }

  uint4 pieces_[2][kPieces];
  float scales_[2][2];  // For each half of the chunk, which is one scale block wide.
};

// Where a result goes. `pair` counts pairs of rows, and `row` is group * kMaxTokens + token.
struct AdjacentRows {
  __device__ static int2 rows(const Matrix& /*matrix*/, int pair) { return {2 * pair, 2 * pair + 1}; }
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
  PerToken<bf16> out;

  __device__ static int2 rows(const Matrix& matrix, int pair) { return {pair, matrix.rows / 2 + pair}; }

  __device__ void store(int row, int pair, float2 result, Operand /*none*/) const {
    out[row][pair] = __float2bfloat16(silu(result.x) * result.y);
  }
};

struct AddToStream : AdjacentRows {
  using Operand = StreamPair;
  StreamUpdate update;

  __device__ Operand load(int token, int pair) const { return {update, token, 2 * pair}; }

  __device__ void store(int token, int pair, float2 result, const Operand& operand) const {
    operand.add<kRowPairs>(update, token, 2 * pair, result);
  }
};

__device__ Group find_group(const Groups& groups) {
  if (blockIdx.y < groups.common_count) {
    return {static_cast<uint16_t>(groups.common_matrix), static_cast<uint16_t>((1U << *groups.tokens.live) - 1)};
  }
  if (groups.just_routed) wait_for_earlier_kernels();
  const uint32_t bits = __ldcg(reinterpret_cast<const uint32_t*>(groups.routed + (blockIdx.y - groups.common_count)));
  return {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits >> 16)};
}

// Grid: (tiles of kRowPairs pairs, groups). Shared memory: a float2 for each warp, token and pair.
template <WeightFormat kFormat, typename Output>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) product_kernel(const Product product, const Output output) {
  extern __shared__ float2 partial_sums[][kMaxTokens * kRowPairs];
  const auto& [matrix, input, groups] = product;
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int quad = threadIdx.x % kWarpSize / 4;  // The pair that this thread multiplies, and the token that it loads.

  if (!groups.just_routed) let_next_kernel_start();
  const Group group = find_group(groups);
  const bool is_common = blockIdx.y < groups.common_count;
  if (!is_common && group.tokens == 0) return wait_for_earlier_kernels();

  int2 rows = Output::rows(matrix, blockIdx.x * kRowPairs + quad);
  rows = {group.matrix * matrix.rows + rows.x, group.matrix * matrix.rows + rows.y};
  int column = warp * Chunk<kFormat>::kColumns;
  Chunk<kFormat> chunk;
  chunk.load(matrix, rows, column);
  wait_for_earlier_kernels();
  if (groups.just_routed) let_next_kernel_start();

  const int result_token = threadIdx.x / kRowPairs;
  const int result_row = blockIdx.y * kMaxTokens + result_token;
  const int result_pair = blockIdx.x * kRowPairs + threadIdx.x % kRowPairs;
  const bool has_result = result_token < kMaxTokens && (group.tokens >> result_token & 1);
  typename Output::Operand operand;
  double squares = 0;
  if (has_result) operand = output.load(result_row, result_pair);
  if (has_result && input.squares != nullptr) squares = input.squares[result_token];

  for (bool is_first = true;; is_first = false) {
#pragma unroll 1
    for (int first_token = 0; group.tokens >> first_token != 0; first_token += kTileTokens) {
      const int token = first_token + quad;
      const bf16* values = input.values[(input.per_group ? blockIdx.y * kMaxTokens : 0) + token] + column;
      const float4 sums = chunk.multiply(values, group.tokens >> token & 1 ? matrix.cols - column : 0);
      float2* partial = &partial_sums[warp][(first_token + threadIdx.x % 4 * 2) * kRowPairs + quad];
      partial[0] = is_first ? float2{sums.x, sums.y} : float2{partial[0].x + sums.x, partial[0].y + sums.y};
      partial += kRowPairs;
      partial[0] = is_first ? float2{sums.z, sums.w} : float2{partial[0].x + sums.z, partial[0].y + sums.w};
    }
    column += warps * Chunk<kFormat>::kColumns;
    if (column >= matrix.cols) break;
    chunk.load(matrix, rows, column);
  }
  __syncthreads();
  if (!has_result) return;

  float2 result{};
  for (int w = 0; w < warps; ++w) {
    result = {result.x + partial_sums[w][threadIdx.x].x, result.y + partial_sums[w][threadIdx.x].y};
  }
  const float factor = input.squares == nullptr ? 1 : rsqrtf(static_cast<float>(squares) / matrix.cols + input.epsilon);
  output.store(result_row, result_pair, {result.x * factor, result.y * factor}, operand);
}

// A grid that the card holds at once is after latency, and wants all its weights loaded before the wait. A larger one
// is after throughput, and wants several blocks on each multiprocessor, so that one loads while another multiplies.
int count_warps(const Matrix& matrix, int blocks) {
  const int chunks = ceil_div(matrix.cols * size_of(matrix.format), kChunkBytes);
  const int most = blocks <= 2 * multiprocessor_count() ? kMaxWarps : kMaxWarps / 2;
  return std::max(kMinWarps, ceil_div(chunks, ceil_div(chunks, most)));
}

template <typename Output>
void launch_product(const Product& product, int pairs, const Output& output, cudaStream_t stream) {
  const dim3 grid(pairs / kRowPairs, product.groups.common_count + product.groups.routed_count);
  const int warps = count_warps(product.matrix, grid.x * grid.y);
  launch(product.matrix.format == WeightFormat::kFp8Block ? product_kernel<WeightFormat::kFp8Block, Output>
                                                          : product_kernel<WeightFormat::kBFloat16, Output>,
         {grid, dim3(warps * kWarpSize), warps * kMaxTokens * kRowPairs * sizeof(float2)}, stream, product, output);
}

}  // namespace

void multiply(const Product& product, PerToken<bf16> out, cudaStream_t stream) {
  launch_product(product, product.matrix.rows / 2, StoreBf16{.out = out}, stream);
}

void multiply(const Product& product, PerToken<float> out, cudaStream_t stream) {
  launch_product(product, product.matrix.rows / 2, StoreFloat{.out = out}, stream);
}

void multiply_gated(const Product& product, int width, PerToken<bf16> out, cudaStream_t stream) {
  launch_product(product, width, StoreGated{.out = out}, stream);
}

void multiply_into_stream(const Product& product, const StreamUpdate& update, cudaStream_t stream) {
  launch_product(product, update.hidden / 2, AddToStream{.update = update}, stream);
}

}  // namespace headrace::cuda::narrow
