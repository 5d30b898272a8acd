// Random weights in the resident layout, made on the GPU so that a full-size layer of experts takes milliseconds.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/cuda/device_test.h"

namespace headrace::cuda::wide {

inline constexpr std::array kFormats{WeightFormat::kBFloat16, WeightFormat::kFp8Block, WeightFormat::kFp8Channel,
                                     WeightFormat::kInt4, WeightFormat::kMxfp4};

inline const char* name_of(WeightFormat format) {
  constexpr std::array kNames{"Fp32", "Bf16", "Fp8Block", "Fp8Channel", "Int4", "Mxfp4"};
  return kNames.at(static_cast<size_t>(format));
}

struct ExpertsShape {
  int hidden = 0;
  int width = 0;
  int routed = 0;
  int active = 0;
  bool has_shared = false;
  bool like_qwen = false;   // A softmax router without a bias, and a gate on the shared expert.
  bool like_llama = false;  // Picks by the logits, without renormalising, and scales the experts' input.
  int groups = 1;
  int active_groups = 1;
  int held_every = 1;    // Only each such expert is held, and in reverse order.
  int shared_width = 0;  // Of a separate shared expert, which takes the place of has_shared.
  WeightFormat shared_format = WeightFormat::kBFloat16;
  int latent = 0;  // Its matrices are BF16.
  GateActivation activation;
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
  const void* group_scales(const Matrix& matrix, int rows, float spread);
  const int* expert_map(const ExpertsShape& shape);
  std::byte* allocate(size_t bytes) { return memory_.emplace_back(allocate_device(bytes)).get(); }

  std::vector<DeviceMemory> memory_;
  uint64_t seed_ = 0;
};

// matrix_group(input), by a kernel that is too plain to be wrong.
std::vector<float> plain_product(const Matrix& matrix, int group, const std::vector<float>& input);

}  // namespace headrace::cuda::wide
