// Sixteen rows of a matrix, or a segment of their columns, in shared memory; and their product with eight tokens.
//
// The weights are the long side of the tensor-core tile. A dot product does not care about the order of its terms, so
// each thread takes consecutive weights and the matching activations, and the matrix needs no special layout.
#pragma once

#include "backend/cuda/narrow/decoder.cuh"
#include "backend/cuda/narrow/kernels.h"
#include "backend/cuda/runtime/math.cuh"

namespace headrace::cuda::narrow {

inline constexpr int kTilePairs = 8;  // A tile holds the first rows of its pairs, and then their second rows.
inline constexpr int kTileRows = 2 * kTilePairs;

inline constexpr int kPieceBytes = 16;              // What a thread reads at once.
inline constexpr int kSpanBytes = 4 * kPieceBytes;  // What four lanes read of one row.
inline constexpr int kStepSpans = 2;                // In FP8, a step is one scale block wide.
inline constexpr int kStepBytes = kStepSpans * kSpanBytes;
inline constexpr int kWarpSteps = 3;  // Fewer would be lost among a warp's other instructions; more need registers.

// A slab's rows each have one span too many. That puts the two rows that a quarter warp reads in different banks.
// Columns past the matrix's end are zero.
class Slab {
 public:
  HEADRACE_PORTABLE static int row_bytes(int steps) { return steps * kStepBytes + kSpanBytes; }
  HEADRACE_PORTABLE static int bytes(int steps) { return kTileRows * row_bytes(steps); }

  __device__ Slab(std::byte* data, int steps) : data_(data), row_bytes_(row_bytes(steps)) {}

  __device__ std::byte* row(int index) const { return data_ + index * row_bytes_; }

 private:
  std::byte* data_;
  int row_bytes_;
};

// What one warp needs, besides the slab, for its steps. Lanes 4t to 4t + 3 hold the activations of token t.
template <WeightFormat kFormat>
class Slice {
  using Format = Decoder<kFormat>;
  static constexpr int kSpanColumns = 4 * Format::kPieceValues;
  static constexpr int kSpans = kWarpSteps * kStepSpans;
  static constexpr int kOctets = Format::kPieceValues / 8;
  static constexpr bool kHoldsValues = kOctets <= 2;  // Otherwise they would not fit the registers.

 public:
  // Takes the steps from `first_step` on of a token's `values`. `rows` are those of pair lane / 4 in the whole stack.
  // Nobody reads the sums of a token that takes no part.
  __device__ Slice(const Matrix& matrix, int2 rows, const bf16* values, bool takes_part, int first_step)
      : takes_part_(takes_part) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      // Past the matrix's end the last span repeats, against weights of zero.
      const int start = (first_step * kStepSpans + span) * kSpanColumns;
      const unsigned column = min(start, matrix.cols - kSpanColumns) + threadIdx.x % 4 * Format::kPieceValues;
      sources_[span] = reinterpret_cast<const uint4*>(values + column);
      if constexpr (kHoldsValues) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) values_[span][octet] = sources_[span][octet];
      }
      if constexpr (Format::kScaling == Scaling::kPiece) {
        if (start >= matrix.cols) continue;  // A code of zero need not mean zero.
        piece_scales_[span] = {Format::load_scale(matrix, rows.x, column), Format::load_scale(matrix, rows.y, column)};
      }
    }
  }

  // Adds the product with up to `steps` of the slab's steps, from `first_step` on, to the sums of pair lane / 4 for
  // token 2 * (lane % 4) and the next one. For each step, `block_scales` has that of the first rows and that of the
  // second rows.
  __device__ void multiply(const Slab& slab, int first_step, int steps, const float2* block_scales,
                           float2 (&sums)[2]) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto pieces = [&](int row) {
      return reinterpret_cast<const uint4*>(slab.row(row) + first_step * kStepBytes) + lane % 4;
    };
    const uint4* first = pieces(lane / 4);
    const uint4* second = pieces(kTilePairs + lane / 4);
#pragma unroll
    for (int step = 0; step < kWarpSteps; ++step) {
      if (step >= steps) break;
      float block[4] = {};
#pragma unroll
      for (int span = step * kStepSpans; span < (step + 1) * kStepSpans; ++span) {
        multiply_span(block, span, first[4 * span], second[4 * span]);
      }
      const float2 scale = Format::kScaling == Scaling::kBlock ? block_scales[first_step + step] : float2{1, 1};
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        sums[token].x += scale.x * Format::kWideningFactor * block[token];
        sums[token].y += scale.y * Format::kWideningFactor * block[2 + token];
      }
    }
  }

 private:
  __device__ uint4 octet_of(int span, int octet) const {
    if constexpr (kHoldsValues) return values_[span][octet];
    return takes_part_ ? sources_[span][octet] : uint4{};
  }

  __device__ void multiply_span(float (&sums)[4], int span, uint4 first, uint4 second) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint4 upper = Format::widen(first, octet, piece_scales_[span].x);
      const uint4 lower = Format::widen(second, octet, piece_scales_[span].y);
      const uint4 values = Format::arrange(octet_of(span, octet));
      mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, values.x, values.y);
      mma_bf16(sums, {upper.z, lower.z, upper.w, lower.w}, values.z, values.w);
    }
  }

  bool takes_part_;
  const uint4* sources_[kSpans];
  uint4 values_[kSpans][kOctets];
  uint2 piece_scales_[kSpans] = {};
};

}  // namespace headrace::cuda::narrow
