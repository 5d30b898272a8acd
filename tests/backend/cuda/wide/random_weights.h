// Random weights in the resident layout, made on the GPU so that a full-size layer of experts takes milliseconds.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/device_test.h"

namespace headrace::cuda::wide {

struct ExpertsShape {
  int hidden = 0;
  int width = 0;
  int routed = 0;
  int active = 0;
  bool has_shared = false;
  bool like_qwen = false;  // A softmax router without a bias, and a gate on the shared expert.
};

// Owns what it hands out. Matrices keep the size of their input.
class RandomWeights {
 public:
  // Of `stacked` weights [rows, cols] in each group, each of them padded.
  Matrix matrix(WeightFormat format, int rows, int cols, int groups = 1, int stacked = 1);
  Mlp mlp(WeightFormat format, int hidden, int width, int groups = 1);
  ExpertWeights experts(WeightFormat format, const ExpertsShape& shape);
  Norm norm(int hidden);

  // Uniform in center +- spread.
  float* floats(int64_t count, float spread, float center = 0);

 private:
  std::byte* allocate(size_t bytes) { return memory_.emplace_back(allocate_device(bytes)).get(); }

  std::vector<DeviceMemory> memory_;
  uint64_t seed_ = 0;
};

// matrix_group(input), by a kernel that is too plain to be wrong.
std::vector<float> plain_product(const Matrix& matrix, int group, const std::vector<float>& input);

}  // namespace headrace::cuda::wide
