#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/runtime/views.h"
#include "backend/cuda/weights/convert.h"

namespace headrace::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kRowsPerWarp = kScaleBlock / kWarps;
constexpr int kColumnsPerLane = kScaleBlock / kWarpSize;

__device__ float read_value(const Conversion& conversion, int row, int column) {
  if (conversion.stored == nullptr) {
    const WeightSlice& slice = conversion.random_slice;
    row += slice.first_row;
    column += slice.first_col;
    const bool is_padding = row >= slice.whole_rows || column >= slice.whole_cols;
    return is_padding ? 0 : conversion.random[int64_t{row} * slice.whole_cols + column];
  }
  const int64_t index = int64_t{row} * conversion.cols + column;
  switch (conversion.stored_dtype) {
    case DType::kBFloat16:
      return static_cast<const bf16*>(conversion.stored)[index];
    case DType::kFloat16:
      return static_cast<const half*>(conversion.stored)[index];
    default:
      return static_cast<const float*>(conversion.stored)[index];
  }
}

// One block for each kScaleBlock x kScaleBlock block of the weight.
__global__ void __launch_bounds__(kWarps* kWarpSize) convert_kernel(Conversion conversion) {
  __shared__ float warp_largest[kWarps];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int first_row = blockIdx.y * kScaleBlock + warp * kRowsPerWarp;
  const int column = blockIdx.x * kScaleBlock + lane * kColumnsPerLane;
  const int rows = column < conversion.cols ? conversion.rows - first_row : 0;
  const auto index = [&](int row) { return int64_t{first_row + row} * conversion.cols + column; };
  wait_for_earlier_kernels();

  float values[kRowsPerWarp][kColumnsPerLane];
  float largest = 0;
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row) {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      values[row][i] = row < rows ? read_value(conversion, first_row + row, column + i) : 0;
      largest = fmaxf(largest, fabsf(values[row][i]));
    }
  }
  warp_largest[warp] = warp_max(largest);
  __syncthreads();
  const float scale = fp8_scale(warp_max<kWarps>(warp_largest[lane % kWarps]));

  const bool is_fp8 = conversion.format == WeightFormat::kFp8Block;
  if (is_fp8 && threadIdx.x == 0) conversion.scales[blockIdx.y * gridDim.x + blockIdx.x] = scale;
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row) {
    if (row >= rows) break;
    const auto [a, b, c, d] = values[row];
    const int64_t quad = index(row) / kColumnsPerLane;
    if (is_fp8) {
      static_cast<__nv_fp8x4_e4m3*>(conversion.data)[quad] =
          __nv_fp8x4_e4m3(float4{a / scale, b / scale, c / scale, d / scale});
    } else {
      static_cast<uint2*>(conversion.data)[quad] = {pack_bf16(a, b), pack_bf16(c, d)};
    }
  }
}

}  // namespace

void convert(const Conversion& conversion, cudaStream_t stream) {
  const dim3 grid(ceil_div(conversion.cols, kScaleBlock), ceil_div(conversion.rows, kScaleBlock));
  launch(convert_kernel, {grid, dim3(kWarps * kWarpSize)}, stream, conversion);
}

}  // namespace headrace::cuda
