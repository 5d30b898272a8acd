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

__device__ float nibble_weight_at(const Matrix& matrix, int64_t index) {
  const int code = static_cast<const uint8_t*>(matrix.data)[index / 2] >> index % 2 * 4 & 15;
  if (matrix.format == WeightFormat::kInt4) {
    const float scale = static_cast<const bf16*>(matrix.group_scales)[index / kScaleGroup];
    return bf16(static_cast<float>(code - 8) * scale);
  }
  const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const int exponent = static_cast<const uint8_t*>(matrix.group_scales)[index / kScaleGroup] - 127;
  return ldexpf(code < 8 ? magnitudes[code] : -magnitudes[code - 8], exponent);
}

__device__ float weight_at(const Matrix& matrix, int64_t row, int col) {
  const int64_t index = row * matrix.cols + col;
  if (matrix.format == WeightFormat::kBFloat16) return static_cast<const bf16*>(matrix.data)[index];
  if (is_4bit(matrix.format)) return nibble_weight_at(matrix, index);
  const int64_t block = row / kScaleBlock * ceil_div(matrix.cols, int{kScaleBlock}) + col / kScaleBlock;
  return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(matrix.data)[index]) *
         matrix.scales[matrix.format == WeightFormat::kFp8Block ? block : row];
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
  std::byte* const data = allocate(code_bytes(format, count));

  Matrix matrix{.format = format, .data = data, .groups = groups, .rows = stacked * padded_rows, .cols = cols};
  if (format == WeightFormat::kBFloat16) {
    fill<bf16>(data, count, {random_bits(++seed_, 0), 0, spread}, period, filled);
  } else if (is_4bit(format)) {
    fill<uint8_t>(data, count / 2, {random_bits(++seed_, 0), 128, 127.99F}, period / 2, filled / 2);
    matrix.group_scales = group_scales(matrix, rows, spread);
  } else {
    fill<__nv_fp8_e4m3>(data, count, {random_bits(++seed_, 0), 0, kFp8Max}, period, filled);
    const int64_t scales = scale_bytes(format, int64_t{groups} * matrix.rows, cols) / int64_t{sizeof(float)};
    matrix.scales = floats(scales, spread / kFp8Max / 2, spread / kFp8Max);
  }
  return matrix;
}

const void* RandomWeights::group_scales(const Matrix& matrix, int rows, float spread) {
  const int64_t all_rows = int64_t{matrix.groups} * matrix.rows;
  const int64_t row_scales = matrix.cols / kScaleGroup;
  const int64_t period = round_up(rows, kScaleBlock) * row_scales;
  std::byte* const scales = allocate(scale_bytes(matrix.format, all_rows, matrix.cols));
  const uint64_t seed = random_bits(++seed_, 0);
  if (matrix.format == WeightFormat::kInt4) {
    fill<bf16>(scales, all_rows * row_scales, {seed, spread / 8, spread / 16}, period, rows * row_scales);
  } else {
    fill<uint8_t>(scales, all_rows * row_scales, {seed, 127 + std::log2(spread / 5), 1.5F}, period, rows * row_scales);
  }
  return scales;
}

const int* RandomWeights::expert_map(const ExpertsShape& shape) {
  if (shape.held_every == 1) return nullptr;
  std::vector<int> map(shape.routed, ExpertWeights::kAbsent);
  int place = ceil_div(shape.routed, shape.held_every);
  for (int expert = 0; expert < shape.routed; expert += shape.held_every) map[expert] = --place;
  std::byte* const copy = allocate(map.size() * sizeof(int));
  check(cudaMemcpy(copy, map.data(), map.size() * sizeof(int), cudaMemcpyHostToDevice));
  return reinterpret_cast<const int*>(copy);
}

Mlp RandomWeights::mlp(WeightFormat format, int hidden, int width, int groups) {
  return {matrix(format, width, hidden, groups, 2), matrix(format, hidden, width, groups)};
}

ExpertWeights RandomWeights::experts(WeightFormat format, const ExpertsShape& shape) {
  const int router_rows = shape.like_qwen ? round_up(shape.routed, kScaleBlock) + 1 : shape.routed;
  const int held = ceil_div(shape.routed, shape.held_every);
  const bool stacks_shared = shape.has_shared && shape.shared_width == 0;
  ExpertWeights experts{
      .router = matrix(WeightFormat::kBFloat16, router_rows, shape.hidden),
      .selection_bias = floats(shape.routed, shape.like_qwen || shape.like_llama ? 0 : 0.005F),
      .routed = shape.routed,
      .active = shape.active,
      .groups = shape.groups,
      .active_groups = shape.active_groups,
      .scale = shape.like_llama ? 1 : 2.446F,
      .renormalize = !shape.like_llama,
      .softmax = shape.like_qwen,
      .ranks_logits = shape.like_llama,
      .scales_input = shape.like_llama,
      .has_shared_gate = shape.like_qwen,
      .map = expert_map(shape),
      .absent = shape.routed - held,
      .mlps = mlp(format, shape.latent > 0 ? shape.latent : shape.hidden, shape.width, held + (stacks_shared ? 1 : 0))};
  experts.mlps.activation = shape.activation;
  if (shape.shared_width > 0) {
    experts.separate_shared = mlp(shape.shared_format, shape.hidden, shape.shared_width);
    experts.separate_shared->activation = shape.activation;
  }
  if (shape.latent > 0) {
    experts.latent = ExpertLatent{matrix(WeightFormat::kBFloat16, shape.latent, shape.hidden), norm(shape.latent),
                                  matrix(WeightFormat::kBFloat16, shape.hidden, shape.latent)};
  }
  return experts;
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
