#include <cuda_fp8.h>

#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/wide/random_weights.h"

namespace headrace::cuda::wide {
namespace {

constexpr int kFillBlocks = 2048;
constexpr int kFillThreads = 256;

// Of every `period` values, those from `filled` on are zero.
template <typename T>
__global__ void fill_kernel(T* values, int64_t count, RandomValues random, int64_t period, int64_t filled) {
  for (int64_t i = blockIdx.x * kFillThreads + threadIdx.x; i < count; i += int64_t{kFillBlocks} * kFillThreads) {
    values[i] = T(i % period < filled ? random[i] : 0.0F);
  }
}

template <typename T>
void fill(std::byte* values, int64_t count, const RandomValues& random, int64_t period = 1, int64_t filled = 1) {
  fill_kernel<<<kFillBlocks, kFillThreads>>>(reinterpret_cast<T*>(values), count, random, period, filled);
  check(cudaDeviceSynchronize());
}

__device__ float weight_at(const Matrix& matrix, int64_t row, int col) {
  const int64_t index = row * matrix.cols + col;
  if (matrix.format == WeightFormat::kBFloat16) return static_cast<const bf16*>(matrix.data)[index];
  return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(matrix.data)[index]) *
         matrix.scales[row / kScaleBlock * ceil_div(matrix.cols, int{kScaleBlock}) + col / kScaleBlock];
}

// One warp for each row.
__global__ void plain_product_kernel(Matrix matrix, int group, const float* input, float* output) {
  float sum = 0;
  for (int col = static_cast<int>(threadIdx.x); col < matrix.cols; col += kWarpSize) {
    sum += weight_at(matrix, int64_t{group} * matrix.rows + blockIdx.x, col) * input[col];
  }
  output[blockIdx.x] = warp_sum(sum);
}

}  // namespace

Matrix RandomWeights::matrix(WeightFormat format, int rows, int cols, int groups, int stacked) {
  const int padded_rows = round_up(rows, kScaleBlock);
  const int64_t period = int64_t{padded_rows} * cols;
  const int64_t filled = int64_t{rows} * cols;
  const int64_t count = period * stacked * groups;
  const float spread = std::sqrt(3.0F / static_cast<float>(cols));
  std::byte* const data = allocate(count * size_of(format));

  Matrix matrix{.format = format, .data = data, .groups = groups, .rows = stacked * padded_rows, .cols = cols};
  if (format == WeightFormat::kBFloat16) {
    fill<bf16>(data, count, {random_bits(++seed_, 0), 0, spread}, period, filled);
  } else {
    fill<__nv_fp8_e4m3>(data, count, {random_bits(++seed_, 0), 0, kFp8Max}, period, filled);
    const int64_t blocks = int64_t{groups} * matrix.rows / kScaleBlock * ceil_div(cols, kScaleBlock);
    matrix.scales = floats(blocks, spread / kFp8Max / 2, spread / kFp8Max);
  }
  return matrix;
}

Mlp RandomWeights::mlp(WeightFormat format, int hidden, int width, int groups) {
  return {matrix(format, width, hidden, groups, 2), matrix(format, hidden, width, groups)};
}

ExpertWeights RandomWeights::experts(WeightFormat format, const ExpertsShape& shape) {
  const int router_rows = shape.like_qwen ? round_up(shape.routed, kScaleBlock) + 1 : shape.routed;
  return {.router = matrix(WeightFormat::kBFloat16, router_rows, shape.hidden),
          .selection_bias = floats(shape.routed, shape.like_qwen ? 0 : 0.005F),
          .routed = shape.routed,
          .active = shape.active,
          .scale = 2.446F,
          .softmax = shape.like_qwen,
          .has_shared_gate = shape.like_qwen,
          .mlps = mlp(format, shape.hidden, shape.width, shape.routed + (shape.has_shared ? 1 : 0))};
}

Norm RandomWeights::norm(int hidden) { return {floats(hidden, 0.5F, 1), 1e-5F}; }

float* RandomWeights::floats(int64_t count, float spread, float center) {
  std::byte* const data = allocate(count * sizeof(float));
  fill<float>(data, count, {random_bits(++seed_, 0), center, spread});
  return reinterpret_cast<float*>(data);
}

std::vector<float> plain_product(const Matrix& matrix, int group, const std::vector<float>& input) {
  constexpr size_t kMostValues = 1 << 18;
  static DeviceArray<float> device_input(kMostValues);
  static const DeviceArray<float> device_output(kMostValues);
  device_input.upload(input);
  plain_product_kernel<<<matrix.rows, kWarpSize>>>(matrix, group, device_input.data(), device_output.data());
  return device_output.download(0, matrix.rows);
}

}  // namespace headrace::cuda::wide
